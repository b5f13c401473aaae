"""Edits that are right on the recorded call, of which the mutants are wrong on another."""
