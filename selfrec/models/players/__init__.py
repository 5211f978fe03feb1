"""The players that are models: local and hosted."""
