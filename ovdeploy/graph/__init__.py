"""Answers questions about an OpenVINO graph: its layers, patterns and cost, and what each of its blocks gives."""
