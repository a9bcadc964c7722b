"""The version of ovdeploy, in a module that every layer may import."""

__version__ = "0.4.0"
