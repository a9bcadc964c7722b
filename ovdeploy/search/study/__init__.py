"""The Optuna study behind `optimize`."""
