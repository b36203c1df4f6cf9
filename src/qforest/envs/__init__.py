"""The built-in environments, and the construction, recording and restoring of any environment."""
