"""Masks and the removal of channels."""
