"""The Categories game, from the AI Categories articles."""

from selfrec.games.categories.game import Categories
from selfrec.games.categories.sheet import parse_answer, score_round

__all__ = ["Categories", "parse_answer", "score_round"]
