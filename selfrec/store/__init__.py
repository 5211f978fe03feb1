"""The run folder: a manifest, chunks of games, and saved analyses."""
