"""Each module has `TRIALS`, functions from a seed and a scratch folder to `Outcome`s, by name.

A function's docstring describes its data in docs/calibration.md.
"""
