"""Before and after the tasks: whether a folder may be written, whether the run passes, and its manifest."""

from collections.abc import Sequence
from typing import Any

import orjson

from raysft import storage
from raysft.errors import RaysftError
from raysft.pipeline.job import Job, sides_of
from raysft.recipe.schema import Recipe
from raysft.store.manifest import MANIFEST, REJECTS, Manifest, SourceInfo, TokenizerInfo, digest, read_manifest, totals
from raysft.store.shards import group_packs
from raysft.store.summary import reason_lines
from raysft.store.tally import Tally, length_to_keep, total
from raysft.store.work import INDEX, Receipt, for_each

_FATES = ("records", "kept", "skipped", "rejected", "dropped_turns")


def existing_manifest(store: str) -> Manifest | None:
    """Refuses a folder in which a store would replace files that raysft did not write."""
    if storage.info(storage.join(store, MANIFEST)):
        return read_manifest(store)
    if storage.info(storage.join(store, REJECTS)) and not storage.info(storage.join(store, INDEX)):
        raise RaysftError(
            f"{storage.redact(store)} has a {REJECTS} that raysft did not write. Give --out another folder."
        )
    return None


def refuse_other_options(job: Job, old: Manifest | None) -> None:
    if old is None or job.recipe.overwrite:
        return
    differences = []
    for key in sorted(job.options.keys() & old.options.keys()):
        was, now = old.options[key], job.options[key]
        if was != now and key in ("tokenizer", "chat_template"):
            name = old.recipe["chat_template"] if key == "chat_template" else None
            differences.append(
                f"another {key.replace('_', ' ')} ({name or 'that of ' + old.recipe['model']}, as it was)"
            )
        elif was != now:
            differences.append(f"{key} {orjson.dumps(was).decode()}, not {orjson.dumps(now).decode()}")
    if differences:
        raise RaysftError(
            f"{storage.redact(job.store)} was prepared with {'; '.join(differences)}. "
            "Give --overwrite to replace it, or --out another folder."
        )


def failure(recipe: Recipe, tallies: dict[str, Tally], train_packs: int | None) -> str | None:
    """Why the run fails, if it does. `train_packs` is None where nothing was packed."""
    whole = total(tallies.values())
    rejected, records = whole.counts["rejected"], whole.counts["records"]
    if rejected > recipe.max_rejects * records:
        head = (
            f"{rejected:,} of {records:,} records ({rejected / records:.1%}) are malformed, and --max-rejects allows "
            f"{recipe.max_rejects:.1%}. Follow the remedies below, or raise it."
        )
        return "\n  ".join([head, *reason_lines(whole, 5, "rejected")])
    for name, tally in tallies.items():
        if not tally.counts["records"]:
            return f"{name} holds no records. Check the path, or leave this source out."
        if not tally.counts["kept"]:
            lines = [f"nothing of {name} can be trained: all its {tally.counts['records']:,} records are left out."]
            if length := length_to_keep(tally, 0):
                lines[0] += (
                    f" --max-length {1 << (length - 1).bit_length()} would hold 99% of the tokens that are too long."
                )
            return "\n  ".join([*lines, *reason_lines(tally, 5)])
    if train_packs == 0:
        return f"--eval-fraction {recipe.eval_fraction} holds out every record. Lower it, or add data."
    return None


def write_rejects(store: str, file: str, receipts: Sequence[Receipt]) -> None:
    parts = [storage.join(store, receipt.rejects) for receipt in receipts if receipt.rejects]
    with storage.open_write(storage.join(store, file)) as out:
        for data in for_each(store, storage.read_bytes, parts):
            out.write(data)


def make_manifest(
    job: Job, receipts: Sequence[Receipt], tallies: dict[str, Tally], overlap: dict[str, Any], tokenizer: TokenizerInfo
) -> Manifest:
    recipe, whole = job.recipe, total(tallies.values())
    shards = [shard for receipt in receipts for shard in receipt.shards]
    by_source: dict[str, list] = {name: [] for name in tallies}
    for shard in shards:
        by_source[shard.source].append(shard)
    counts = {
        **{fate: whole.counts[fate] for fate in _FATES},
        **totals(shards),
        "duplicates": overlap["duplicates"],
        "eval_prompts": overlap["eval_prompts"],
        "sides": {side: totals(shard for shard in shards if shard.side == side) for side in ("train", "eval")},
        "sources": {
            name: {**{fate: tally.counts[fate] for fate in _FATES}, **totals(by_source[name])}
            for name, tally in tallies.items()
        },
    }
    resolved = recipe.model_dump(mode="json", exclude={"out", "overwrite", "address", "train"})
    for source in (*resolved["sources"], *resolved["eval"]):
        source["path"] = storage.redact(source["path"])
    return Manifest(
        fingerprint=digest([job.options, [(shard.source, shard.side, shard.checksum) for shard in shards]]),
        recipe=resolved,
        tokenizer=tokenizer,
        sources=[SourceInfo(source.name, source.weight, source.shuffle) for source, _ in sides_of(recipe)],
        shards=shards,
        group_packs=group_packs(recipe.max_length),
        counts=counts,
        weighted=bool(whole.counts["weighted"]),
        fields=sorted(whole.sample_fields),
        statistics={"total": whole.to_json(), "sources": {name: tally.to_json() for name, tally in tallies.items()}},
        options=job.options,
    )
