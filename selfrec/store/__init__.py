"""The folders of runs and studies: manifests, chunks of games, and stored results."""
