"""The `raysft` command, with a module for each subcommand.

A subcommand imports the rest of raysft inside its function, so that `--help` loads only click and answers at once.
Its docstring is its help. The first sentence is its line in the list of commands, and must fit there in 80 columns.
"""
