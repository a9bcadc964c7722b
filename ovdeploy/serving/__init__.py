"""The HTTP service of `serve`. It is in the slim wheel too, and needs the `serve` extra."""
