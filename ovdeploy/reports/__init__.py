"""Results as files: tables, figures and HTML pages."""
