"""A renderer writes a branch of a chat as text, and marks the parts of that text that are trained.

`registry` lists the renderers. Nearly every model uses the one in `jinja`.
"""
