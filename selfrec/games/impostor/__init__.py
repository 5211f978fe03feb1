"""The Impostor game, from Samuel Fitoussi's LLM Impostor Benchmark."""

from selfrec.games.impostor.game import Impostor as Impostor
