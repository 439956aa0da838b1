"""Finding settings by successive halving, in which each rung is a sweep."""
