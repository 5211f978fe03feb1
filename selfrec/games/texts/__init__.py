"""Outside texts: reading their files, and the game that shows them to a reader."""

from selfrec.games.texts.game import Texts as Texts
from selfrec.games.texts.reading import read_prompts as read_prompts
from selfrec.games.texts.reading import read_texts as read_texts
