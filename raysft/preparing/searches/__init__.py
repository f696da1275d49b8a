"""The searches that must see all records before any is tokenized: duplicates, shared questions, leaks and `take`.

They all work alike. `index.py` writes a few small work files for each split. A search reads those in tasks of bounded
size, which pass rows to each other through files, and writes the records to leave out as drops (see `shares.py`).
`duplicates.py` finds exact duplicates first, and `selection.py` runs the other searches in order.
"""
