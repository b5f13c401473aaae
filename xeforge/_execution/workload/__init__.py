"""Running the user's code, recording its calls, and replaying calls like them."""
