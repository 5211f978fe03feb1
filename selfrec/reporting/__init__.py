"""Runs and results for people to read: one game, or the whole report."""
