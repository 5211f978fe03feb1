"""Local and hosted models: loading, chat templates, the engine that runs them, and players."""
