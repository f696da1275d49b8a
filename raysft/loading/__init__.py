"""Packs to batches: order, mixing and collators."""
