"""A small imitation of HyperParallel, with the interfaces that dryfit relies on."""
