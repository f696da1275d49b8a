"""Build the JSON that `raysft diff --json` prints. The text and the page show the same findings.

Scripts read these keys, so they must not change.
"""

import tempfile
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from raysft import files
from raysft.console import counted
from raysft.inspecting.diff.causes import DELETED, UNRECOGNIZED, Causes, left_out
from raysft.inspecting.diff.counting import MatchCounts
from raysft.inspecting.diff.examples import read_examples
from raysft.inspecting.diff.hashes import name_hash, record_rows, token_texts
from raysft.inspecting.diff.matching import KINDS, match
from raysft.inspecting.diff.settings import (
    can_change_prompts,
    changed_settings,
    changed_template,
    changed_tokenizer,
    source_keys,
)
from raysft.loading.mix_summary import epoch_findings, weight_notes
from raysft.loading.mixing import SourceSize
from raysft.loading.plan import Plan
from raysft.store.manifest import totals
from raysft.store.reader import Store, check_counts


def diff_findings(old: Store, new: Store) -> dict[str, Any]:
    check_counts(old)
    check_counts(new)
    old_sources = old.counts["sources"]
    new_sources = new.counts["sources"]
    tokenizer = changed_tokenizer(old, new)
    template = changed_template(old.tokenizer_files(), new.tokenizer_files())
    renders_otherwise = bool(tokenizer or template)

    # Other settings can leave a record nothing but its line. That counts only if the source has kept its length.
    kept_names = {name: name for name in old_sources if name in new_sources}
    sources_by_line = [
        name_hash(name)
        for name in _with_other_prompts(old, new, kept_names, renders_otherwise)
        if old_sources[name]["records"] == new_sources[name]["records"]
    ]

    counts = MatchCounts()
    most_rows = old.counts["samples"] + new.counts["samples"]
    with tempfile.TemporaryDirectory(prefix="raysft-diff-") as folder:
        causes = Causes(old, new, folder, most_rows)
        for matches in match(_rows_of_both(old, new), most_rows, folder, sources_by_line):
            counts.add(matches)
            causes.add(matches)
        new_names = counts.new_names(old_sources, new_sources)
        reshaped = _with_other_prompts(old, new, new_names, renders_otherwise) + _with_hidden_changes(new)
        # An added record may have replaced a removed one on its line, or may be that record under other settings.
        doubts = {
            name: [DELETED, UNRECOGNIZED] if name in reshaped else [DELETED]
            for name in new_sources
            if counts.by_source["added"][name_hash(name)]
        }
        removed_rows = [example.old for example in counts.examples("removed") if example.old is not None]
        removed_causes = causes.of(removed_rows, new_names, doubts)

    return {
        "old": _store_findings(old),
        "new": _store_findings(new),
        "settings": changed_settings(old, new, new_names),
        "tokenizer": tokenizer,
        "template": template,
        "sources": _source_findings(old, new, counts, new_names),
        "records": {kind: counts.total(kind) for kind in KINDS},
        "moved": counts.moved,
        "examples": read_examples(old, new, counts, removed_causes),
        "notes": _notes(old, new, counts),
    }


def _with_other_prompts(old: Store, new: Store, new_names: dict[str, str], renders_otherwise: bool) -> list[str]:
    """Return the sources in which the same record may have another prompt now."""
    settings = changed_settings(old, new, new_names)
    return [
        name
        for name in new_names.values()
        if renders_otherwise or any(can_change_prompts(setting, name) for setting in settings)
    ]


def _with_hidden_changes(store: Store) -> list[str]:
    """Return the sources whose samples may differ although their records and settings do not."""
    joins_documents = store.manifest.recipe["concat_docs"]
    return [name for name, keys in source_keys(store).items() if keys["transform"] or joins_documents]


def _rows_of_both(old: Store, new: Store) -> Iterator[NDArray]:
    texts = token_texts(old)
    yield from record_rows(old, texts, is_new=False)
    if new.manifest.tokenizer.files != old.manifest.tokenizer.files:
        texts = token_texts(new)
    yield from record_rows(new, texts, is_new=True)


def _store_findings(store: Store) -> dict[str, Any]:
    return {
        "path": files.redact(store.path),
        "fingerprint": store.fingerprint,
        "records": store.counts["kept"],
        "trained_tokens": store.counts["sides"]["train"]["trained_tokens"],
    }


def _source_findings(old: Store, new: Store, counts: MatchCounts, new_names: dict[str, str]) -> list[dict[str, Any]]:
    old_figures = _source_figures(old)
    new_figures = _source_figures(new)
    old_names = {new_names.get(name, name): name for name in old_figures}
    sources = []
    for name in old_names | new_figures:
        old_name = old_names.get(name, name)
        records = {kind: counts.by_source[kind][name_hash(old_name if kind == "removed" else name)] for kind in KINDS}
        figures = {"old": old_figures.get(old_name), "new": new_figures.get(name)}
        sources.append({"name": name, **figures, "records": records})
    return sources


def _source_figures(store: Store) -> dict[str, dict[str, Any]]:
    """Return each source's figures by its name. Its share is of the tokens that an epoch trains."""
    sizes = _training_sources(store)
    drawn = {source["name"]: source for source in epoch_findings(sizes)} if sizes else {}
    figures = {}
    for name, counts in store.counts["sources"].items():
        figures[name] = {
            "name": name,
            "records": counts["kept"],
            "trained_tokens": totals(shard for shard in store.shards() if shard.source == name)["trained_tokens"],
            "share": drawn.get(name, {}).get("trained_token_share", 0.0),
            "times_seen": drawn.get(name, {}).get("epochs", 0.0),
            "left_out": dict(left_out(store, name)),
        }
    return figures


def _training_sources(store: Store) -> list[SourceSize]:
    return Plan(store, 1).sources if store.shards() else []


def _notes(old: Store, new: Store, counts: MatchCounts) -> list[str]:
    notes = []
    in_both = counts.total("same") + counts.total("changed")
    for name, store, only_in_it in (("old", old, counts.total("removed")), ("new", new, counts.total("added"))):
        compared = in_both + only_in_it
        if compared == store.counts["kept"]:
            continue
        cause = "Records that come from one line are compared together."
        if store.manifest.recipe["concat_docs"]:
            cause = (
                "`concat_docs` joins documents and cuts them elsewhere, so one edit changes the samples after it. "
                "To compare documents, prepare both stores without it."
            )
        notes.append(f"The {name} store's {counted(store.counts['kept'], 'record')} count as {compared:,}. {cause}")
    if counts.by_line_alone:
        notes.append(
            f"Of the changed records, {counts.by_line_alone:,} are paired only by their lines, since the new settings "
            "left them no prompt or answer of their own. If lines have moved, those pairs are wrong."
        )
    has_transform = any(keys["transform"] for keys in source_keys(new).values())
    if has_transform and counts.total("same") < max(old.counts["kept"], new.counts["kept"]):
        notes.append(
            "A store records a transform's name and not its code, so an edit of that is not among the settings."
        )
    return notes + [f"In the new store: {note}" for note in weight_notes(_training_sources(new))]
