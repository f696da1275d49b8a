"""This package checks a run's input before the work starts, and turns rows from Python into units."""
