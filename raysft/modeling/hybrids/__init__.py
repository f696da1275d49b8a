"""A hybrid model has convolutions or recurrences, which take no mask. This package runs those on packs and trees."""
