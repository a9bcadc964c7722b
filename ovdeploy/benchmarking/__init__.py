"""The parts of `benchmark`: what to time, on which inputs, against whom, and the search for the best settings."""
