"""What `raysft inspect` shows of a store: its records, its packs, its training steps and its worst records."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from raysft import files
from raysft.accounting.funnel import is_curated
from raysft.accounting.tally import Tally
from raysft.console import counted
from raysft.errors import RaysftError
from raysft.inspecting.curation import curation_lines, stored_curation_summary
from raysft.inspecting.lines import LineRange, file_lines_text
from raysft.inspecting.lookup import RecordInPack, find_lines
from raysft.inspecting.sample_view import show_pack, show_samples
from raysft.inspecting.steps import StepPacks
from raysft.inspecting.terminal import Terminal
from raysft.inspecting.vocabulary import load_vocabulary
from raysft.inspecting.worst import describe_missing_scores, worst_records
from raysft.objectives import OBJECTIVES
from raysft.samples.scored.group_counts import numbered_samples
from raysft.store.manifest import MANIFEST
from raysft.store.reader import Store
from raysft.store.work import INDEX
from raysft.types import Pack, Side

_FATE_OF_KIND = {"skipped": "skipped", "rejected": "rejected", "turn": "a turn is dropped"}
_CACHED_PACKS = 64
_SOURCES_NAMED = 5


def looks_like_store(path: str) -> bool:
    """Return whether this is a store, finished or not, and not a source."""
    folder = files.locate(path)
    if files.is_url(path) and "*" in path:
        return False
    info = files.info(folder)
    if not (info and info.is_folder):
        return False
    if files.info(files.join(folder, INDEX)):
        return True
    # A folder of data may have a manifest.json of its own.
    manifest = files.join(folder, MANIFEST)
    return bool(files.info(manifest)) and b'"group_packs"' in files.read_bytes(manifest)


def show_overview(terminal: Terminal, store: Store) -> None:
    """Show what curation removed from each source, if the recipe curates, and then the first pack."""
    curation = stored_curation_summary(store.manifest)
    if curation["benchmarks"] or is_curated(Tally.from_json(store.manifest.statistics["total"])):
        for line in curation_lines(curation):
            terminal.line(str(line))
        terminal.write()
    show_packs(terminal, store, [0], "train")


def show_lines(terminal: Terminal, store: Store, line_ranges: Sequence[LineRange], layout: str | None) -> None:
    """Show what a store holds of the records on these lines, and what it left out of them."""
    hits_by_record: dict[tuple[str, int], list[RecordInPack]] = defaultdict(list)
    for hit in sorted(find_lines(store, line_ranges)):
        hits_by_record[hit.source, hit.line].append(hit)
    rejects_by_record = _rejects_at(store, line_ranges)
    records = set()
    for line_range in line_ranges:
        picked = line_range.pick(hits_by_record.keys() | rejects_by_record.keys())
        if not picked:
            raise RaysftError(_no_record_message(store, line_range))
        records.update(picked)

    vocabulary = load_vocabulary(store.tokenizer_files())
    read_pack = lru_cache(_CACHED_PACKS)(store.pack)
    terminal.legend()
    for file, line in sorted(records):
        terminal.write()
        hits = hits_by_record.get((file, line))
        if hits:
            all_samples = numbered_samples([read_pack(hit.pack_id, hit.side) for hit in hits])
            samples = [sample for sample in all_samples if (sample.source, sample.line) == (file, line)]
            show_samples(terminal, samples, vocabulary, tree_capacity=_tree_capacity(store, layout))
            terminal.line("stored in " + ", ".join(f"{hit.side} pack {hit.pack_id}" for hit in hits))
        for reject in rejects_by_record.get((file, line), ()):
            fate = _FATE_OF_KIND[reject["kind"]]
            terminal.line(f"{file}:{line}  {fate} as {reject['reason']}: {reject['detail']}", "red")


def _rejects_at(store: Store, line_ranges: Sequence[LineRange]) -> dict[tuple[str, int], list[dict[str, Any]]]:
    rejects_by_record = defaultdict(list)
    for reject in store.rejects():
        if any(line_range.contains(reject["source"], reject["line"]) for line_range in line_ranges):
            rejects_by_record[reject["source"], reject["line"]].append(reject)
    return rejects_by_record


def _no_record_message(store: Store, line_range: LineRange) -> str:
    sentences = [f"the store has no record from {line_range}."]
    if store.manifest.recipe["concat_docs"]:
        sentences.append("`concat_docs` joins documents, and keeps only the first line of each joined sample.")
    if store.counts.get("unlisted"):
        sentences.append("It does not list the records that `where`, a transform or `take` left out.")
    names = ", ".join(source.name for source in store.manifest.sources[:_SOURCES_NAMED])
    sentences.append(f"The store was made from {names}.")
    return " ".join(sentences)


def _tree_capacity(store: Store, layout: str | None) -> int | None:
    """Return the most tokens to draw as one tree, or None to draw the samples apart. `layout` overrides the store's."""
    if layout == "tree":
        return sys.maxsize
    if layout is None and store.layout == "tree":
        return store.pack_length
    return None


def show_worst(terminal: Terminal, store: Store, count: int) -> None:
    model, records = worst_records(store, load_vocabulary(store.tokenizer_files()), count)
    if not records:
        raise RaysftError(describe_missing_scores(store))
    terminal.line(f"These are the records that {model} finds worst. Each trained token is marked by its loss.")
    for record in records:
        terminal.write()
        terminal.heading(record.title)
        if terminal.detail != "brief":
            terminal.shaded_text(record.texts)


def show_packs(terminal: Terminal, store: Store, pack_ids: Sequence[int], side: Side) -> None:
    _show_loaded_packs(terminal, store, [(pack_id, store.pack(pack_id, side)) for pack_id in pack_ids], side)


def show_step(terminal: Terminal, store: Store, step: StepPacks) -> None:
    """Show the packs' text, and then the files and lines of each. That list is last, so that it stays on the screen."""
    packs = {pack_id: store.pack(pack_id) for pack_ids in step.ranks for pack_id in pack_ids}
    if terminal.detail != "brief":
        _show_loaded_packs(terminal, store, list(packs.items()), "train")
        terminal.write()
    terminal.heading(f"══ {step.title}")
    for rank, pack_ids in enumerate(step.ranks):
        on_worker = f" on worker {rank}" if len(step.ranks) > 1 else ""
        for pack_id in pack_ids:
            pack = packs[pack_id]
            terminal.line(f"pack {pack_id}{on_worker}: {_pack_summary(pack, store)}")
            terminal.line("  " + file_lines_text((member.source, member.line) for member in pack.members))


def _show_loaded_packs(terminal: Terminal, store: Store, packs: Sequence[tuple[int, Pack]], side: Side) -> None:
    vocabulary = load_vocabulary(store.tokenizer_files())
    terminal.legend()
    for pack_id, pack in packs:
        terminal.write()
        terminal.heading(f"══ {side} pack {pack_id}: {_pack_summary(pack, store)}")
        show_pack(terminal, pack, vocabulary, has_groups=OBJECTIVES[store.objective].has_groups)


def _pack_summary(pack: Pack, store: Store) -> str:
    trained_tokens = int(pack.run_length[pack.run_weight > 0].sum())
    samples = counted(len(pack.members), "sample")
    return f"{samples}, {len(pack.ids):,} of {store.pack_length:,} tokens, {trained_tokens:,} trained"
