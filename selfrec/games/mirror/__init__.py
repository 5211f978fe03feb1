"""The Mirror-Window Game, from the post "A Mirror Test For LLMs"."""

from selfrec.games.mirror.game import Mirror as Mirror
