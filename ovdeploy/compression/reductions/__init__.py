"""Rewrites of a float graph that cut its work with no training: a smaller input, fewer tokens, fewer blocks."""
