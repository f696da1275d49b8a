"""The problems that a record can have, and the counts of those that a run found."""
