"""This package has a file for each format. `formats/registry.py` lists them, and says how to write one."""
