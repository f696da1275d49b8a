"""This package joins or starts Ray, and runs functions on it or in this process."""
