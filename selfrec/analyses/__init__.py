"""Instruments that work on sites and contrasts, and know nothing about any game."""
