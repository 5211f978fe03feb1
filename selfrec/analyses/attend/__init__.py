"""Where attention goes from the answer position, and what cutting it does."""
