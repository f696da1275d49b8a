"""The check before training tries each fast path on the real model, and drops those that fail or give other results."""
