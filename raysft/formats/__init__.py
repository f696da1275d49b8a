"""This package parses rows into records. `registry.py` lists the formats, and says how to add one."""
