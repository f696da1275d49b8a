"""`diff` beside the `prepare` that made one of its stores, at a size and at ten times that.

python -m benchmarks.diff --megabytes 100

The old store is compared with two others. In `edited`, every hundredth line is deleted and every hundredth answer is
longer, so no shard is the same. In `template`, the chat template is another, so no record is the same.
"""

import argparse
import tempfile
from pathlib import Path

import orjson

from benchmarks.export import measure, print_runs
from benchmarks.text import MODEL
from benchmarks.workloads import MB, generate


def write_edited(data: Path, edited: Path) -> None:
    with open(data, "rb") as lines, open(edited, "wb") as file:
        for number, line in enumerate(lines):
            if number % 100 == 0:
                continue
            if number % 100 == 50:
                row = orjson.loads(line)
                row["messages"][-1]["content"] += " That is all."
                line = orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
            file.write(line)


def measure_size(data: Path, folder: Path) -> dict[str, dict[str, float]]:
    def prepare(source: Path, store: str, *flags: str) -> dict[str, float]:
        return measure(["prepare", source, "--model", MODEL, "--out", folder / store, *flags], on_ray=False)

    write_edited(data, folder / "edited.jsonl")
    prepare(folder / "edited.jsonl", "edited")
    prepare(data, "template", "--chat-template", "plain")
    runs = {"prepare": prepare(data, "old")}
    for store in ("edited", "template"):
        runs[f"diff {store}"] = measure(["diff", folder / "old", folder / store], on_ray=False)
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=100, help="of the smaller input")
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks"))
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)

    smaller_runs: dict[str, dict[str, float]] = {}
    for size in (arguments.megabytes, 10 * arguments.megabytes):
        data = generate("chats", size * MB, arguments.work)
        with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
            runs = measure_size(data, Path(folder))
        print_runs(size, runs, smaller_runs)
        smaller_runs = runs


if __name__ == "__main__":
    main()
