"""Exact rewrites, which make a float graph faster and leave its outputs as they are."""
