"""What a run leaves: its checkpoints, and the saved model with the files that serve it."""
