"""Reads and writes bundles: folders with a model, and a manifest that says how to use it and how it was made."""
