"""This package takes data from files to packs, for `prepare`, `validate` and `raysft.pipeline`. Start at run.py."""
