"""Reads what users saved, without running it, and finds the architecture that it belongs to."""
