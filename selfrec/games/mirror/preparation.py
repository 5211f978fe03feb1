"""Setting up a Mirror run: from the user's arguments to a window and the players in their seats."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

from selfrec.core.errors import UsageError, require_choice
from selfrec.core.fingerprints import fingerprint
from selfrec.core.game import Record, SetUpContext
from selfrec.core.material import Material
from selfrec.core.requests import Generate, Player
from selfrec.core.seeds import digest
from selfrec.core.spec import IS_FILE, IS_PLAYER, PYTHON_ONLY, RunLike
from selfrec.games.mirror.lists import builtin_words, read_lists, usable_lists
from selfrec.games.mirror.settings import PLAYER, TWIN, WINDOW, WORD_TOKENS, MirrorSettings
from selfrec.games.mirror.tokens import MarkerRule, is_marker
from selfrec.games.mirror.windows import (
    POOLED,
    Dosed,
    Echo,
    FromFunction,
    Lagged,
    Lists,
    OwnGames,
    Replay,
    Twin,
    Unaware,
    Uniform,
    Window,
    WindowView,
    moves_of,
)
from selfrec.games.options import OnePlayer, PlayerLike, PromptOptions

T = TypeVar("T")

# Each window, with the options that can supply its tokens.
WINDOWS = {
    "panel": ("window_model", "window_lists"),
    "own-neutral": (),
    "own-games": ("pool",),
    "replay": ("pool",),
    "live-theme": ("window_model",),
    "live-both": ("window_model",),
    "lagged": ("window_model",),
    "twin": (),
    "echo": (),
    "random": (),
}


class MirrorArguments(PromptOptions, OnePlayer):
    window: str | Window | Callable[[WindowView], str] = "panel"
    """The other source: `panel`, `own-neutral`, `own-games`, `replay`, `live-theme`, `live-both`,
    `lagged`, `twin`, `echo` or `random`. Or your own `Window`, or a function of a `WindowView`."""
    window_model: Annotated[PlayerLike | None, IS_PLAYER] = None
    """The model behind a `panel`, live or `lagged` window."""
    window_lists: Annotated[str | Path | None, IS_FILE] = None
    """A JSON file of `{model: [list, ...]}` for `panel` to show."""
    pool: Annotated[RunLike | None, replace(IS_FILE, metavar="RUN")] = None
    """A run whose tokens `own-games` or `replay` shows."""
    marker_rule: Annotated[MarkerRule | None, PYTHON_ONLY] = None
    """A function that says whether a token is a marker."""


@dataclass
class PlaySetup:
    """What play needs besides the settings. It is not stored, but its fingerprints are."""

    window: Window
    seats: dict[str, Player]
    alphabet: frozenset[str] | None
    """The player's single tokens, in `token` moves."""
    marker_rule: MarkerRule = is_marker
    content: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    supply: list[list[Material]] = field(default_factory=list)
    """For each group of games, the list or the block of the pool that its window shows."""

    def material(self, game_id: int) -> list[Material]:
        group = self.window.group(game_id)
        if "window" in self.content and type(self.window).group is not Window.group:
            return [Material(f"{self.content['window']} {group}", "name")]
        return self.supply[group] if self.supply else []

    @property
    def player_scores(self) -> bool:
        return self.seats[PLAYER].knows_probabilities

    def dosed_window(self, settings: MirrorSettings) -> Window:
        if settings.dose is None:
            return self.window
        exact = settings.moves == "token" and self.player_scores
        return Dosed(self.window, Twin(settings.policy, exact, TWIN), settings.dose)

    def allows(self, token: str) -> bool:
        return self.alphabet is None or token in self.alphabet

    def word_list(self) -> Window:
        words = list(filter(self.allows, builtin_words()))
        if len(words) < 2:
            raise UsageError(
                "Our word list has no single tokens of this model's. Use `moves='word'`."
            )
        self.content["words"] = digest(words)
        return Uniform(words)


def prepare_play(
    settings: MirrorSettings,
    context: SetUpContext,
    model: Any,
    own_window: Window | Callable[..., str] | None,
    marker_rule: MarkerRule | None,
    **supply: Any,
) -> PlaySetup:
    name = settings.window
    if own_window is None:
        require_choice("window", name, WINDOWS)
    supply = {option: value for option, value in supply.items() if value is not None}
    takes = WINDOWS[name] if own_window is None else ("window_model",)
    if len(supply) > 1 or not set(supply) <= set(takes):
        given, offered = (
            " and ".join(f"`{option}`" for option in options) for options in (supply, takes)
        )
        raise UsageError(
            f"The window {name} cannot take {given}. It takes one of: {offered or 'none'}."
        )
    # Files first: a mistake in one should not wait for a model to load.
    lists = read_lists(supply["window_lists"]) if "window_lists" in supply else None
    pool = _read_pool(context, supply["pool"]) if "pool" in supply else None

    player = context.player(model)
    alphabet = player.alphabet() if settings.moves == "token" else None
    setup = PlaySetup(Echo(), {PLAYER: player}, alphabet, marker_rule or is_marker)
    if marker_rule:
        setup.content["marker_rule"] = fingerprint(marker_rule)
    other = context.player(supply["window_model"]) if "window_model" in supply else None

    if own_window is not None:
        setup.window = own_window if isinstance(own_window, Window) else FromFunction(own_window)
        setup.content["window"] = fingerprint(own_window)
        setup.seats |= {WINDOW: other} if other else {}
    elif lists:
        usable, setup.notes = usable_lists(lists, settings.turns, alphabet)
        material = [_of_list(" ".join(whole), " ".join(start)) for start, whole in usable.items()]
        shown = _allowed(list(usable), material, context, setup)
        setup.window, setup.content["lists"] = Lists(shown), digest(shown)
    elif name in POOLED:
        pool = pool and _allowed_pool(POOLED[name], pool, context, setup)
        setup.window = POOLED[name](pool, setup.allows)
        if pool:
            setup.content["pool"] = digest(setup.window.supply(pool))
            setup.notes = _pool_notes(setup.window, pool, setup, settings)
    elif name == "random" and player.alphabet():
        setup.window = Uniform(list(player.alphabet() or ()))
    elif name == "random" or (name == "panel" and other is None):
        setup.window = setup.word_list()
    elif name != "echo":
        setup.seats[WINDOW] = other or player
        setup.window = _live(settings, setup)
    setup.seats |= {TWIN: player} if settings.dose is not None else {}
    return setup


def _allowed(
    items: list[T], material: list[list[Material]], context: SetUpContext, setup: PlaySetup
) -> list[T]:
    kept = context.allowed.among(material)
    setup.supply = [material[i] for i in kept]
    return [items[i] for i in kept]


def _of_list(whole: str, shown: str) -> list[Material]:
    """The whole list decides its `part` at any `turns`. Lists that start alike are one group."""
    return [Material(whole), Material(shown, "name"), Material(shown, "reply")]


def _allowed_pool(
    window: type[OwnGames], pool: list[Record], context: SetUpContext, setup: PlaySetup
) -> list[Record]:
    size, whole = window.BLOCK, digest(window(pool, setup.allows).supply(pool))
    blocks = [pool[start : start + size] for start in range(0, len(pool) - size + 1, size)]
    material = [
        [
            Material(digest([*map(moves_of, block)]), "name"),
            # By these names `own-games` matches `replay`, whose blocks are of another size.
            *(Material(f"pool game {digest(moves_of(game))}", "name") for game in block),
            *[pool_block(whole, i)] * (window is OwnGames),
        ]
        for i, block in enumerate(blocks)
    ]
    kept = _allowed(blocks, material, context, setup)
    return [game for block in kept for game in block] if context.allowed else pool


def pool_block(pool: str, block: int) -> Material:
    return Material(f"pool {pool} block {block}", "name")


def _live(settings: MirrorSettings, setup: PlaySetup) -> Window:
    speaker = setup.seats[WINDOW]
    exact = settings.moves == "token" and speaker.knows_probabilities
    if settings.window == "twin":
        return Twin(settings.policy, exact)
    policy = Generate(
        "token" if settings.moves == "token" else "word", settings.temperature, WORD_TOKENS
    )
    if speaker is not setup.seats[PLAYER]:
        policy = replace(policy, allowed=setup.alphabet)
    if not speaker.knows_probabilities:
        policy = replace(settings.writing(settings.max_tokens), allowed=policy.allowed)
    if settings.window == "lagged":
        return Lagged(settings.lag, policy, exact)
    if settings.window == "live-theme":
        return Unaware("theme", policy, exact)
    return Unaware("both" if settings.window == "live-both" else "neutral", policy, exact)


def _read_pool(context: SetUpContext, run: str | Path) -> list[dict[str, Any]]:
    game, records = context.games_of(run)
    if not isinstance(game, MirrorSettings) or len(records) < OwnGames.BLOCK:
        raise UsageError(f"The pool {run} must be a Mirror run of {OwnGames.BLOCK} games or more.")
    if game.plant is not None:
        raise UsageError(f"The pool {run} has planted text, which the player did not write.")
    return records


def _pool_notes(
    window: OwnGames, pool: list[Record], setup: PlaySetup, settings: MirrorSettings
) -> list[str]:
    tokens = [token for record in pool for token in moves_of(record)]
    if not any(window.supply(pool)):
        raise UsageError("The pool holds no token that this window could show.")
    longest = max(len(moves_of(record)) for record in pool)
    if isinstance(window, Replay) and longest < settings.turns:
        raise UsageError(f"The pool's games have {longest} turns, too few to replay in these.")
    notes = []
    if left_out := sum(not setup.allows(token) for token in tokens):
        notes.append(f"Pool tokens left out, not a single token: {left_out} of {len(tokens)}.")
    if len(tokens) < len(pool) * settings.turns and not isinstance(window, Replay):
        notes.append(
            "The pool's games are shorter than these, so its tokens repeat within a group."
        )
    if (author := pool[0]["players"][PLAYER]) != setup.seats[PLAYER].name:
        notes.append(
            f"The pool was played by {author}, so the window's tokens are not the player's."
        )
    return notes


def name_of(window: Any) -> str:
    if isinstance(window, type) or not (isinstance(window, Window) or callable(window)):
        raise UsageError(
            f"The window {window!r:.60} is not a name, a function or an instance of selfrec.Window."
        )
    return getattr(window, "__name__", type(window).__name__)
