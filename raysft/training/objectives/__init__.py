"""The losses: over tokens, over groups of scored answers, and of the routers of a mixture of experts."""
