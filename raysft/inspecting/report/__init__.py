"""The HTML page that `raysft report` writes about a store. `page.py` fills in the template `page.html`."""
