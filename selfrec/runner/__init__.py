"""Turning a game and its players into a stored run."""
