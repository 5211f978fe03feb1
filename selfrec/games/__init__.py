"""The games. They touch no model, cache or run folder.

In a game's folder, `settings` holds its options, `rules` plays one game, `measures` summarises a
run, and `game` joins them into the `Game` that the rest of selfrec uses.
"""
