"""The search for an INT8 graph that keeps its accuracy: repairs first, then layers in float."""
