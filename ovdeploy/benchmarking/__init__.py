"""Does the work of `benchmark`: opens the models, makes their inputs, and times and tunes them."""
