"""Metrics, scoring, parity, and the budget with its verdict."""
