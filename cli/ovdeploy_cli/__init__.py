"""The ovdeploy command: parse, call one SDK function, render."""
