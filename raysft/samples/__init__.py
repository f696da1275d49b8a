"""This package turns records into samples. Start with `builder.py`."""
