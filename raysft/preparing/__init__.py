"""One run from files to packs, and the sinks that it can end in."""
