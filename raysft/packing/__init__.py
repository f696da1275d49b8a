"""This package puts samples into packs. Start with `packs.py`."""
