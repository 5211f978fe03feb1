"""Experiments that change activations and watch the answer."""
