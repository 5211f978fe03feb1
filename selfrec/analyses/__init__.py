"""Analyses, one to a folder. They work on sites and contrasts, and know nothing about any game.

In each folder, `__init__.py` declares the analysis, `spec.py` holds its options, `run.py` does the
work, and `summary.py` says what a result found. `causal/` is what the causal ones share.
"""
