"""Analyses, one to a folder. They work on sites and contrasts, and know nothing about any game.

In each folder, `__init__.py` declares the analysis and says what a result found, `spec.py` holds
its options, and `run.py` does the work. `causal/` is what the causal ones share.
"""
