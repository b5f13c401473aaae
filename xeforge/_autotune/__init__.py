"""Which parameters are free, and the search for their best values."""
