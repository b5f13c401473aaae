"""What a run found: for the terminal, as JSON and as a web page."""
