"""Every setting is declared here once, on a field. The command line loads this package, so it imports nothing heavy."""
