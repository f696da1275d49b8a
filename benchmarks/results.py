"""The results file. A run replaces the figures that it measures, and keeps the others from the same machine."""

import datetime
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import orjson
import psutil

Results = dict[str, dict[str, Any]]
"""For each part: its `machine`, the `date` of its last run, and its `rows` by name."""

_PACKAGES = ("raysft", "ray", "trl", "transformers", "datasets", "tokenizers", "fastokens", "pyarrow", "orjson")


def machine(cores: int) -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": cores,
        "machine_cores": os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}},
    }


def load(file: Path) -> Results:
    try:
        return dict(orjson.loads(file.read_bytes())) if file.exists() else {}
    except (ValueError, TypeError) as error:
        raise SystemExit(f"{file} is not a results file ({error}). Name another with --results.") from None


def record(file: Path, part: str, name: str, row: dict[str, Any], hardware: dict[str, Any]) -> None:
    results = load(file)
    rows = results[part]["rows"] if results.get(part, {}).get("machine") == hardware else {}
    rows[name] = rows.get(name, {}) | row
    results[part] = {"machine": hardware, "date": datetime.date.today(), "rows": rows}
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(orjson.dumps(results, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
