"""Drive `export --for`: plan the data files, have a task write each that is missing, and then add the data card."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from raysft import files
from raysft.cluster.checks import check_visible, check_writable
from raysft.cluster.choosing import Executors
from raysft.cluster.executor import Executor, InProcess
from raysft.console import counted, say
from raysft.errors import UsageError
from raysft.interop.exports.advice import MAKE_MODEL
from raysft.interop.exports.card import CARD, render_card
from raysft.interop.exports.folder import VERSION, claim_folder, finished_files
from raysft.interop.exports.job import ExportJob, write_file
from raysft.interop.exports.mix import ExportFile, Mix, plan_files
from raysft.interop.exports.refusals import check_carried
from raysft.interop.exports.tokenizer import TOKENIZER, exported_tokenizer
from raysft.interop.exports.trainer import ExportSettings
from raysft.interop.exports.trainers import TRAINERS
from raysft.loading.mix_summary import say_weight_notes
from raysft.loading.mixing import position_of
from raysft.modeling.weights import make_model
from raysft.recipe.schema import Recipe
from raysft.recipe.training import DEFAULT_GLOBAL_BATCH
from raysft.store.lock import reading
from raysft.store.manifest import digest
from raysft.store.output_checks import check_output_folder, inputs_of
from raysft.store.reader import Store, check_counts
from raysft.types import Side

_FILES_PER_CPU = 16


@dataclass(frozen=True)
class Export:
    job: ExportJob
    counts: dict[Side, Counter[str]]
    """Each side's `files`, `rows`, `samples`, `tokens` and `trained_tokens`, and the `room` that they take in packs."""


def export_for(
    store: Store,
    trainer: str,
    to: str,
    *,
    context_parallel: int = 1,
    pack_length: int | None = None,
    steps: int | None = None,
    global_batch: int = DEFAULT_GLOBAL_BATCH,
    overwrite: bool = False,
    address: str | None = None,
    **order: Any,
) -> Export:
    """Write a store for one of `TRAINERS`, or finish doing so. `order` takes a plan's seed, weights and `mix_by`."""
    # Every trainer can take a store of token trees, since the export unfolds them.
    check_carried(store, TRAINERS[trainer].title, carries=("trees", *TRAINERS[trainer].carries))
    check_counts(store)
    check_output_folder(to, inputs_of(store))
    settings = _make_settings(store, context_parallel, pack_length)

    train = Mix(store, "train", **order)
    say_weight_notes(train)
    mixes: dict[Side, Mix] = {"train": train}
    packs: dict[Side, int] = {}
    if steps:
        packs["train"] = position_of(steps, train.epoch_packs, global_batch)
    else:
        packs["train"] = train.packs_to_cover_sources()
    if settings.has_eval:
        mixes["eval"] = Mix(store, "eval")
        packs["eval"] = mixes["eval"].epoch_packs
    data_files = []
    for side, mix in mixes.items():
        data_files += plan_files(mix, packs[side], settings.pack_length)

    file_ends = [file.stretches[-1].stop for file in data_files]
    fingerprint = digest([VERSION, trainer, settings, train.state(0), file_ends, store.manifest.recipe])[:12]
    tokenizer_files, tokenizer = exported_tokenizer(store)
    job = ExportJob(store, trainer, settings, mixes, packs, files.locate(to), fingerprint, tokenizer)
    check_writable(job.folder)
    with reading(store.path):
        return _write_folder(job, data_files, tokenizer_files, overwrite=overwrite, address=address)


def _make_settings(store: Store, context_parallel: int, pack_length: int | None) -> ExportSettings:
    length = pack_length or store.pack_length
    if length < store.longest:
        raise UsageError(f"a pack must hold the store's longest sample. Give --pack-length {store.longest} or more.")
    settings = ExportSettings(
        pack_length=length,
        longest=store.longest,
        context_parallel=context_parallel,
        weighted=store.manifest.weighted,
        has_eval=bool(store.shards("eval")),
    )
    padding = -length % settings.length_multiple
    return replace(settings, pack_length=length + padding)


def _write_folder(
    job: ExportJob,
    data_files: list[ExportFile],
    tokenizer_files: dict[str, bytes],
    *,
    overwrite: bool,
    address: str | None,
) -> Export:
    names = [job.name_of(file) for file in data_files]
    small_files = _small_files(job, names, tokenizer_files)
    present = claim_folder(job.folder, job.fingerprint, [*names, *small_files, CARD], overwrite=overwrite)

    counts_by_name = finished_files(job.folder, names, present)
    if counts_by_name:
        say(f"Already written: {len(counts_by_name):,} of {counted(len(data_files), 'file')}.")
    missing = [file for file in data_files if job.name_of(file) not in counts_by_name]
    if missing:
        with ExitStack() as stack:
            executor = _pick_executor(stack, job, missing, address)
            new_counts = executor.map(write_file, job, missing, f"{counted(len(missing), 'file')} to be written")
        counts_by_name.update(zip(map(job.name_of, missing), new_counts, strict=True))

    counts: dict[Side, Counter[str]] = {side: Counter() for side in job.mixes}
    for file in data_files:
        counts[file.side].update(counts_by_name[job.name_of(file)], files=1)
    if CARD not in present:  # a card that is there stays, since its owner may have added to it
        small_files[CARD] = render_card(job, counts).encode()
    for name, data in small_files.items():
        files.write_bytes(files.join(job.folder, name), data)
    return Export(job, counts)


def _small_files(job: ExportJob, data_file_names: list[str], tokenizer_files: dict[str, bytes]) -> dict[str, bytes]:
    """Return the files that the driver writes, by name: the tokenizer's, and any others that the trainer reads."""
    names_by_split: dict[str, list[str]] = {}
    for path in data_file_names:
        split, _, name = path.partition("/")
        names_by_split.setdefault(split, []).append(name)
    contents = {f"{TOKENIZER}/{name}": data for name, data in tokenizer_files.items()}
    if not job.tokenizer.mistral_file:
        contents[MAKE_MODEL] = Path(make_model.__file__).read_bytes()
    return contents | job.trainer.other_files(names_by_split, job.fingerprint)


def _pick_executor(stack: ExitStack, job: ExportJob, data_files: list[ExportFile], address: str | None) -> Executor:
    """Pick this process or Ray as `prepare` does. A token is about as much work here as a byte of input is there."""
    packs: Counter[Side] = Counter()
    for file in data_files:
        packs[file.side] += sum(map(len, file.stretches))
    tokens = sum(job.mixes[side].estimate_tokens(count) for side, count in packs.items())
    recipe = Recipe.model_validate({"address": address})
    executor = Executors(stack, recipe, job.folder).for_work([], other_bytes=tokens)
    if not isinstance(executor, InProcess):
        from raysft.cluster.scaling import more_nodes

        stack.enter_context(more_nodes(1 + len(data_files) // _FILES_PER_CPU))
        check_visible([files.join(job.store.path, shard.file) for shard in job.store.manifest.shards], None)
    return executor
