"""Edits to source: the editor, patches, fresh names, and writing files safely."""
