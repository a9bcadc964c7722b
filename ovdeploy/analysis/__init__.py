"""What is inside a model, and which of its layers bear compression."""
