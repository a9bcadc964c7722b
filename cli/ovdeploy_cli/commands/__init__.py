"""One file for each command: its options, its call to the SDK and its view."""
