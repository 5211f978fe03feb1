"""Outside texts: reading their files, and the game that shows them to a reader."""

from selfrec.games.texts.game import Texts
from selfrec.games.texts.reading import read_texts
from selfrec.games.texts.table import read_prompts

__all__ = ["Texts", "read_prompts", "read_texts"]
