"""This package writes a run's result into its `--out` folder, which may hold a store already."""
