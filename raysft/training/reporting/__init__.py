"""What a run reports: its events and metrics, and the arithmetic and the memory that it needs."""
