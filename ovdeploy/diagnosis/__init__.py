"""The checks behind `doctor`: of the installed packages, and of the machine."""
