"""What every package shares: records as dataclasses, the settings, and the errors."""
