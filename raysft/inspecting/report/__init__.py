"""The HTML pages of `raysft report` and `raysft diff`. `page.py` fills in `page.html`, the report of a store."""
