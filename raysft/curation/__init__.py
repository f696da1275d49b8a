"""What raysft changes or leaves out between reading a file and rendering its records.

`steps.py` has the steps, which judge each row or record by itself. The other files hash and compare records for the
searches in `preparing/searches/`, which must see all records at once.
"""
