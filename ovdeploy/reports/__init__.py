"""Writes results as files: tables, figures and HTML pages."""
