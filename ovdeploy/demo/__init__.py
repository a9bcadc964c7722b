"""Makes the model and the data that `ovdeploy demo` starts from."""
