"""The steps between a file's rows and rendering: what is changed, and what is left out."""
