"""Turns a finished model into a cascade, in which easy inputs are answered early."""
