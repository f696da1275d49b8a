"""Showing data to the user, for `raysft inspect`, `validate` and `report`.

`inspect` starts in `source_view.py` or `store_view.py`, `validate` in `findings.py`, and `report` in `report/page.py`.
`masks.py` works out which text is trained, for both the terminal and the report.
"""
