"""What to prepare and how to train it: the schema, and loading it from YAML and flags."""
