"""The parts of `benchmark`: what to time, on which inputs, against which baselines, and tuning."""
