"""`raysft export --for` writes a store as a folder that another trainer's loader reads. Start at run.py."""
