"""Compression within a budget: the session, the passes that make candidates, and the loop that selects one."""
