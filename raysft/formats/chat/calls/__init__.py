"""Tools, the calls that an assistant makes to them, and their results."""
