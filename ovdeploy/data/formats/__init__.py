"""The readers of the data formats. To add one, subclass `Reader` in `base.py` and register it in `registry.py`."""
