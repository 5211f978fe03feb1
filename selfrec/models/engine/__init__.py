"""Running batches of token sequences through a model, so that no token is computed twice."""
