"""Running batches of sequences through a model."""
