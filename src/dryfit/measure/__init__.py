"""Runs a job for real and records its memory, as the truth to hold a dry run against."""
