"""This package finds a model, checks that it fits a store, and reads its weights."""
