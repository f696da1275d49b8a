"""This package reads a source's files as rows, in splits that tasks can work on.

`listing` and `hub` find the files, `units` plans what each task reads, `containers` cuts a file into excerpts, and
`splits` collects those into splits. `gathering` brings together the rows that belong to one record.
"""
