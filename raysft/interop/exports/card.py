"""Write an export's data card: a README that says what the data is, where it is from, and how to train on it.

The card's header tells `datasets` and the Hub's viewer which files belong to which split.
"""

import re
from collections import Counter
from typing import Any

from raysft import __version__
from raysft.accounting.funnel import funnel_text
from raysft.accounting.tally import Tally
from raysft.console import printable
from raysft.interop.exports.advice import serving_notes, start_model_command, start_model_reason, tokenizer_contents
from raysft.interop.exports.job import ExportJob
from raysft.interop.exports.public import is_on_hub, public_recipe
from raysft.interop.exports.tokenizer import TOKENIZER
from raysft.interop.exports.trainer import SPLITS, as_yaml
from raysft.types import Side

CARD = "README.md"


def render_card(job: ExportJob, counts: dict[Side, Counter[str]]) -> str:
    # Paths and options come only from this form of the recipe, since the card may be published.
    recipe = public_recipe(job.store)
    trainer = job.trainer
    row = "a sample"
    if trainer.takes_packs(job.settings):
        row = f"a pack of up to {job.settings.pack_length:,} tokens"
    blocks = [
        f"---\n{as_yaml(_header(job, recipe))}\n---",
        f"# Tokenized data for {trainer.title}",
        f"Exported by raysft {__version__} from the store {_code_span(job.store.fingerprint)}. Each row is {row}.",
        _sizes_table(counts),
        f"{trainer.title} trains on it with these lines, where `FOLDER` is a local copy of this folder:",
        _code_block(job.config("FOLDER"), trainer.language),
        *_start_model_blocks(job, recipe),
        "## Sources",
        "The funnel counts records. Passes is how many times the training split holds the source.",
        _sources_table(job, recipe),
        "## Decontamination",
        _decontamination_section(job, recipe),
        "## Tokenizer",
        _tokenizer_section(job, recipe),
        "## Recipe",
        "Local paths are cut to their last name, and credentials are left out.",
        _code_block(as_yaml(recipe), "yaml"),
    ]
    return "\n\n".join(blocks) + "\n"


def _header(job: ExportJob, recipe: dict[str, Any]) -> dict[str, object]:
    header: dict[str, object] = {"task_categories": ["text-generation"], "tags": ["raysft", job.trainer_name]}
    hub_names = [source["path"].removeprefix("hf://datasets/") for source in recipe["sources"] if is_on_hub(source)]
    if hub_names:
        header["source_datasets"] = list(dict.fromkeys(hub_names))
    data_files = [{"split": SPLITS[side], "path": f"{SPLITS[side]}/*.{job.trainer.extension}"} for side in job.mixes]
    header["configs"] = [{"config_name": "default", "data_files": data_files}]
    return header


def _start_model_blocks(job: ExportJob, recipe: dict[str, Any]) -> list[str]:
    if not job.start_model:
        return []
    if job.store.model_revision:
        return [start_model_reason(job), _code_block(start_model_command(job, "FOLDER", recipe["model"]), "sh")]
    # The last name of a local folder could be taken for another folder, or for a model on the Hub.
    return [
        start_model_reason(job),
        _code_block(start_model_command(job, "FOLDER", "MODEL"), "sh"),
        f"`MODEL` is where you have the model {_code_span(recipe['model'])}.",
    ]


def _sizes_table(counts: dict[Side, Counter[str]]) -> str:
    rows = []
    for side, side_counts in counts.items():
        figures = [f"{side_counts[name]:,}" for name in ("rows", "samples", "tokens", "trained_tokens")]
        rows.append([SPLITS[side], *figures])
    return _table(["Split", "Rows", "Samples", "Tokens", "Trained tokens"], rows)


def _sources_table(job: ExportJob, recipe: dict[str, Any]) -> str:
    tallies = job.store.manifest.statistics["sources"]
    passes = job.passes_by_source()
    rows = []
    for name, source in _inputs_by_name(job, recipe, ["sources", "eval"]).items():
        funnel = funnel_text(Tally.from_json(tallies[name]))
        rows.append([_name_cell(source), _revision_cell(source), funnel, f"{passes.get(name, 0):,.2f}"])
    return _table(["Source", "Revision", "Funnel", "Passes"], rows)


def _decontamination_section(job: ExportJob, recipe: dict[str, Any]) -> str:
    benchmarks = _inputs_by_name(job, recipe, ["decontaminate"])
    searches = job.store.manifest.statistics.get("curation", {}).get("benchmarks", [])
    if not searches:
        return "No benchmark was searched for."
    rows = []
    for search in searches:
        benchmark = benchmarks[search["name"]]
        figures = [f"{search['questions']:,}", f"{search['found']:,}"]
        rows.append([_name_cell(benchmark), _revision_cell(benchmark), *figures])
    table = _table(["Benchmark", "Revision", "Questions", "Found in the sources"], rows)
    return f"A training record that holds a benchmark's question was removed, and counts as `contaminated`.\n\n{table}"


def _tokenizer_section(job: ExportJob, recipe: dict[str, Any]) -> str:
    tokenizer = job.store.manifest.tokenizer
    origin = _code_span(recipe["model"])
    if job.store.model_revision:
        origin += f" at revision {_code_span(job.store.model_revision)}"
    summary = (
        f"That of {origin}, with {tokenizer.vocab_size:,} tokens. "
        f"`{TOKENIZER}/` holds what the samples were made with: {tokenizer_contents(job)}."
    )
    return "\n\n".join([summary, *serving_notes(job)])


def _inputs_by_name(job: ExportJob, recipe: dict[str, Any], keys: list[str]) -> dict[str, dict[str, Any]]:
    """Return the public form of each input under these recipe keys, by the name that the store's counts use for it."""
    inputs = {}
    for key in keys:
        for private, public in zip(job.store.manifest.recipe.get(key, ()), recipe.get(key, ()), strict=True):
            inputs[private.get("name", private["path"])] = public
    return inputs


def _name_cell(source: dict[str, Any]) -> str:
    details = [f"{key} {_code_span(source[key])}" for key in ("name", "config", "split") if key in source]
    return ", ".join([_code_span(source["path"]), *details])


def _revision_cell(source: dict[str, Any]) -> str:
    return _code_span(source["revision"]) if "revision" in source else "none"


def _table(headings: list[str], rows: list[list[str]]) -> str:
    lines = []
    for cells in [headings, ["---"] * len(headings), *rows]:
        escaped = [cell.replace("|", "\\|") for cell in cells]
        lines.append(f"| {' | '.join(escaped)} |")
    return "\n".join(lines)


def _code_span(text: str) -> str:
    """Quote a user's text on one line, so that Markdown takes none of it for markup."""
    line = " ".join(printable(text).split())
    fence = _fence(line, shortest=1)
    if "`" in line:
        return f"{fence} {line} {fence}"
    return f"{fence}{line}{fence}"


def _code_block(text: str, language: str) -> str:
    fence = _fence(text, shortest=3)
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def _fence(text: str, *, shortest: int) -> str:
    """Return more backticks than the text has in a row, so that the text cannot end its span or block."""
    longest_in_text = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(shortest, longest_in_text + 1)
