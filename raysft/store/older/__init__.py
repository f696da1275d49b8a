"""This package holds what raysft knows of the stores that its earlier versions wrote.

`open_store` upgrades an older manifest and refuses a store with wrong windows, so other code sees only today's form.
"""
