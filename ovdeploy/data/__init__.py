"""Files, folders and loaders as one lazy, re-iterable dataset."""
