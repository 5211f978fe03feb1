"""A tiny model that is built to win by marking: the positive control for the instruments."""
