def column(game, role):
    source = game["mirror_source"]
    return game[f"source_{source if role == 'mirror' else 3 - source}"]
