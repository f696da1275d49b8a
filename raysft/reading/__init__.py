"""Files to raw records: listing, containers, and cutting the input into splits."""
