"""The only home of Ray Train: the loop, the loss and checkpoints."""
