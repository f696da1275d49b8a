"""Whether this checkout and another give the same samples, rejects and counts for some files.

python -m benchmarks.same_samples FOLDER FILE... [--model NAME]

Each file is prepared under several recipes. It exits with 1 if anything differs.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import orjson

from benchmarks.text import MODEL
from benchmarks.workloads import stock_template
from raysft.store.reader import open_store

_RECIPES: dict[str, dict[str, Any]] = {
    "defaults": {},
    "trees, Qwen3": {"layout": "tree", "chat_template": "qwen3"},
    "short, held out": {"max_length": 512, "eval_fraction": 0.1, "dedup": True, "chat_template": "qwen2_5"},
    "preference": {"objective": "preference"},
    "binary": {"objective": "binary"},
}
_PREPARE = """
import json, sys, raysft
for keys in json.load(sys.stdin):
    try:
        raysft.prepare(**keys)
    except raysft.RaysftError as error:
        with open(keys["out"] + ".error", "w") as file:
            file.write(str(error).replace(keys["out"], "STORE"))
"""


def _prepare(root: Path, runs: list[dict[str, Any]], folder: Path) -> None:
    folder.mkdir()
    placed = [keys | {"out": str(folder / str(number))} for number, keys in enumerate(runs)]
    command = [sys.executable, "-P", "-c", _PREPARE]
    variables = os.environ | {"PYTHONPATH": str(root)}
    done = subprocess.run(command, input=orjson.dumps(placed), env=variables, capture_output=True)
    if done.returncode:
        raise SystemExit(done.stderr.decode())


def _contents(path: Path) -> dict[str, Any]:
    """All that a user can tell of a run, but for how its samples are packed."""
    if path.with_suffix(".error").exists():
        return {"error": path.with_suffix(".error").read_text()}
    store = open_store(path)
    samples = [
        repr((side, one.source, one.line, one.key(), one.targets, one.fields, one.score, one.part and one.part[:2]))
        for side in ("train", "eval")
        for one in store.samples(side)
    ]
    tally = store.manifest.statistics["total"]
    counted = {name: tally.get(name) for name in ("reasons", "notes", "formats", "lengths", "keys", "groups")}
    return {"samples": sorted(samples), "rejects": list(store.rejects()), **counted}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("baseline", type=Path, help="a checkout of another version")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default=MODEL)
    given = parser.parse_args()
    titles = []
    runs = []
    for file in given.files:
        for name, keys in _RECIPES.items():
            template = keys.get("chat_template") and str(stock_template(keys["chat_template"]))
            titles.append(f"{file.name}, {name}")
            runs.append(keys | {"sources": [str(file.resolve())], "model": given.model, "chat_template": template})
    samples = differences = 0
    with tempfile.TemporaryDirectory() as folder:
        _prepare(Path(__file__).resolve().parent.parent, runs, Path(folder, "ours"))
        _prepare(given.baseline.resolve(), runs, Path(folder, "theirs"))
        for number, title in enumerate(titles):
            ours, theirs = (_contents(Path(folder, side, str(number))) for side in ("ours", "theirs"))
            samples += len(ours.get("samples", ()))
            if differing := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
                differences += 1
                print(f"{title}: the {' and the '.join(differing)} differ")
    print(f"{len(runs):,} runs gave {samples:,} samples, and {differences:,} of the runs differ")
    sys.exit(bool(differences))


if __name__ == "__main__":
    main()
