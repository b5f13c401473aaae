"""What runs in the user's own process: the decorator, its launch path, and bundles."""
