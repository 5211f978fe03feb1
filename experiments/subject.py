"""The run that the four experiments on patching, steering and attention share."""

from pathlib import Path

import selfrec


def lagged_run(model: str, out: Path) -> selfrec.Run:
    """With no model named, the organism plays, and is trained first if need be."""
    if not model:
        model = str(out / "organism")
        if not Path(model, "config.json").exists():
            selfrec.organism(model)
    folder = out / f"{Path(model).name}-lagged"
    return selfrec.play("mirror", model=model, window="lagged", games=128, out=folder)
