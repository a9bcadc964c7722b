"""What the user asked for: options, defaults, the settings file, and the recipe that repeats a result."""
