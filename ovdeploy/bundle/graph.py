"""Stands in for ovdeploy.graph.precision until its last importer has moved."""

from ovdeploy.graph.precision import has_full_range_weights

__all__ = ["has_full_range_weights"]
