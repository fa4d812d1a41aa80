"""A framework's rules against the truth."""
