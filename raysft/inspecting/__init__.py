"""Showing data to the user, for `raysft inspect`, `validate`, `report` and `diff`.

`inspect` starts in `source_view.py` or `store_view.py`, `validate` in `findings.py`, `report` in `report/page.py`, and
`diff` in `diff/findings.py`. `masks.py` works out which text is trained, for both the terminal and the pages.
"""
