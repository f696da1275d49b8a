"""This package runs a frozen model over a store, and saves what it computes for each target as the store's scores.

They serve as the reference of a preference loss, as a teacher, and as each record's loss. store/score_files.py
describes their files.
"""
