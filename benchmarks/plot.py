"""The speed table as a picture."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.results import Results
from benchmarks.runs import PEERS
from benchmarks.tables import hardware, rates
from benchmarks.workloads import MB, WORKLOADS

_COLOURS = {"floor": "#cfcfcf", "raysft": "#0072b2", "datasets": "#009e73", "ray": "#e69f00", "trl": "#d55e00"}
_TITLES = {key: peer.title for key, peer in PEERS.items()} | {"raysft": "raysft", "floor": "floor: parse and tokenize"}


def plot(results: Results, file: Path) -> None:
    rows = {WORKLOADS[name].title: rates(row) for name, row in results["speed"]["rows"].items()}
    figure = Figure(figsize=(8.5, 1.6 + 0.95 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, (key, colour) in enumerate(_COLOURS.items()):
        drawn = [(at, rate, row["trl"]) for at, row in enumerate(rows.values()) if (rate := row[key])]
        if drawn:
            places, widths = [at + (place - 2) * 0.17 for at, _, _ in drawn], [rate / MB for _, rate, _ in drawn]
            bars = axes.barh(places, widths, 0.16, color=colour, label=_TITLES[key])
            labels = [
                f"{rate / MB:.3g}" + (f"  ({rate / trl:.1f}× TRL)" if key == "raysft" and trl else "")
                for _, rate, trl in drawn
            ]
            axes.bar_label(bars, labels, padding=3, fontsize=8, fontweight="bold" if key == "raysft" else "normal")
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.margins(x=0.18)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("MB of JSON lines a second: raysft with its start-up, the others without theirs")
    axes.set_title(hardware(results["speed"]["machine"]), fontsize=10)
    figure.legend(loc="outside lower center", ncols=len(_COLOURS), frameon=False, fontsize=9)
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=130)
