"""Finds out what is inside a model, and how sensitive each layer is to compression."""
