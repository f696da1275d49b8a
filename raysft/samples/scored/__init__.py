"""This package builds and counts groups of scored answers, for the `preference` and `binary` objectives."""
