"""Training a model towards its compressed form."""
