"""Operator analysis: interfaces, kernels and sharding rules, read from the frameworks and checked by running."""
