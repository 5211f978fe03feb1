"""Whole procedures, built from the runner and the analyses."""
