"""`python tests/stored/make_study.py FOLDER` stores a small study, for later code to open.

Run it with a release's source first on the path. Never rewrite the folder of an old one.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import pandas as pd

import selfrec

HERE = "/HERE"
"""Stands for the plan's folder in the stored files."""
PLAN = """\
figures = []

[play]
model = "scripted:marker"
readers = ["first", "second"]
turns = 4
games = 10
layers = [1]

[probe]

[compare]

[behaviour]

[confirm]
"""


def write_plan(folder):
    """Write the plan beside its two readers, which differ in one constant."""
    model = Path(__file__).with_name("v1") / "model"
    for name in ("first", "second"):
        shutil.copytree(model, folder / name)
    config = folder / "second" / "config.json"
    config.write_bytes(config.read_bytes().replace(b"1e-06", b"1e-02"))
    (folder / "plan.toml").write_text(PLAN)
    return folder / "plan.toml"


def replace_in_texts(study, old, new):
    for path in study.rglob("*"):
        if path.suffix in (".json", ".csv"):
            path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))


def store(out):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        to_parquet = pd.DataFrame.to_parquet

        # A chunk's audit names its model, and has a checksum, so it cannot be edited afterwards.
        def without_paths(table, **options):
            if "model" in table:
                table = table.assign(model=table["model"].str.replace(str(folder), HERE))
            return to_parquet(table, **options)

        with patch.object(pd.DataFrame, "to_parquet", without_paths):
            selfrec.study(write_plan(folder), out=folder / "study")
        replace_in_texts(folder / "study", str(folder), HERE)
        # These are large or many, and no step reads them.
        unwanted = "report.html", "bundle.zip", "models", "probe-*.csv", "locks", ".*lock*"
        shutil.copytree(folder / "study", out, ignore=shutil.ignore_patterns(*unwanted))


if __name__ == "__main__":
    store(Path(sys.argv[1]))
