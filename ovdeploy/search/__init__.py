"""The searches: each proposes candidates, and `compression/select.py` tests them."""
