"""Gathering brings together the rows of a source that belong to one record, wherever they lie.

The messages of a chat may be a row each, and so may the events of a log or the scored answers to a prompt.
"""
