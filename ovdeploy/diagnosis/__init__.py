"""Checks the installed packages and the machine, for `doctor`."""
