"""A run's five verdicts, from its games and its saved analyses."""

from selfrec.core.findings import QUESTIONS, Verdict
from selfrec.run import Run

# The analysis whose saved result gives each verdict, and the command that makes it.
_SOURCES = {
    "decodable": ("probe", "selfrec probe RUN"),
    "beyond_surface": ("probe", "selfrec probe RUN"),
    "self_specific": ("crossed", "selfrec crossed --model A --model B --other C --out DIR"),
    "used": ("steer", "selfrec steer RUN"),
}


def verdicts(run: Run) -> dict[str, Verdict]:
    found = run.game.verdicts(run.games) if run.games else {}
    saved = run.analyses()
    for name, (analysis, command) in _SOURCES.items():
        result = saved.get(analysis)
        if result and not result.stale and name in result.verdicts:
            found[name] = result.verdicts[name]
            continue
        cause = (
            "The run has changed since it was analysed" if result else "The analysis was not run"
        )
        if not run.layers and analysis != "crossed":
            cause, command = (
                "The run holds no activations",
                "selfrec read run RUN --model M --out NEW",
            )
        found[name] = Verdict("not_tested", f"{cause}. Next: {command}")
    no_observer = Verdict("not_tested", "This game has no ideal observer.")
    return {name: found.get(name, no_observer) for name in QUESTIONS}
