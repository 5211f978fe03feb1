"""The Prefill game: did the model choose this word of its reply, or did someone put it there?"""

from selfrec.games.prefill.game import Prefill as Prefill
