"""Samples to packs: bins and token trees."""
