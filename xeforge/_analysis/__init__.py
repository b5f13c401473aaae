"""Reading, analysing, editing and safely writing the user's source."""
