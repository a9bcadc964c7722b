"""One module for each public verb: it checks the arguments, and calls the packages below."""
