"""Reads files, folders and loaders as one lazy dataset, and divides it into splits."""
