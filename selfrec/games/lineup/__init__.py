"""The Lineup game: whole texts, the model's own beside another author's."""

from selfrec.games.lineup.game import Lineup as Lineup
