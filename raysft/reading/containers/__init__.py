"""A container is the way in which a file holds its rows, such as JSONL, CSV or Parquet.

`detect` tells which container a file has, and `cutting` hands the file to the module that cuts that kind into excerpts.
"""
