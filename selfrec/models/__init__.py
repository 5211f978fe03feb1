"""Players that are models: chat rendering, the hooked model and its cache, remote servers."""
