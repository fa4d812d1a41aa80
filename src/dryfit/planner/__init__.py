"""Searches for configurations that fit. Estimates only choose what to simulate; results are simulations."""
