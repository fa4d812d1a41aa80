"""A HyperParallel checkout as a source, and advice and code for adding an operator to it."""
