"""Training speed on one GPU, beside TRL."""
