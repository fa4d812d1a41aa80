"""DTensor as a source: its rule tables, and what it does when run."""
