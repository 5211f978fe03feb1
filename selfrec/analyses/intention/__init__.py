"""Does a model look back at its own choice of a word?"""
