"""Static analyses of the user's source, none of which imports it."""
