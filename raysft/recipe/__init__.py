"""A recipe says what to prepare and how to train on it. This package holds its schema, and loads it."""
