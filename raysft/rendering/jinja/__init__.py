"""Rendering by a model's own chat template."""
