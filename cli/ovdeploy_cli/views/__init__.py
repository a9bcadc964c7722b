"""How each result is shown in the terminal."""
