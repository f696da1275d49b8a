"""This package deals with samples that are longer than `max_length`."""
