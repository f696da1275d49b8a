"""A run that writes nothing: the same steps as `prepare`, for their counts alone."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice

from raysft.pipeline.commit import failure
from raysft.pipeline.job import Job, Work, builder_of, make_job, plan_works, sides_of
from raysft.pipeline.keys import Overlap, files_of, rows_of
from raysft.pipeline.run import start_cluster
from raysft.pipeline.split import process_split
from raysft.pipeline.tasks import map_splits, with_line_numbers
from raysft.reading.splits import Split
from raysft.recipe.schema import Recipe
from raysft.samples import readiness
from raysft.store.tally import EXAMPLES, Tally
from raysft.types import Pack, Side

SMALL_BYTES = 64_000_000
"""Up to this much input is done in this process, which is over before Ray would have paid for its start."""


@dataclass(frozen=True)
class DryRun:
    recipe: Recipe
    tallies: dict[str, Tally]
    """By source. Duplicates and shared prompts are among the kept: they are counted below, and not removed."""
    sizes: dict[str, dict[Side, Counter[str]]]
    """By source and side: `samples`, `packs`, `tokens` and `trained_tokens`. Empty without a model."""
    overlap: dict[str, int]
    """How many `duplicates` and `eval_prompts` there are."""
    overlap_examples: dict[str, list[tuple[tuple[str, int], tuple[str, int]]]]
    """The first of each: its file and line, and those of the record that it matches."""
    warnings: list[str]
    failure: str | None
    """Why `prepare` would fail."""


def _size(side: Side, packs: list[Pack]) -> tuple[Side, Counter[str]]:
    members = [member for pack in packs for member in pack.members]
    return side, Counter(
        samples=len(members),
        packs=len(packs),
        tokens=sum(len(pack.ids) for pack in packs),
        trained_tokens=sum(end - start for member in members for start, end, _ in member.targets),
    )


def _try_split(job: Job, work: Work, split: Split) -> tuple[list[tuple[Side, Counter[str]]], Tally, bytes]:
    result = process_split(job, work, split, {}, _size)
    return result.emitted, result.tally, result.keys.to_bytes()


def dry_run(recipe: Recipe) -> DryRun:
    """Without a model in the recipe, records are only parsed."""
    works = plan_works(recipe)
    job = make_job(recipe, works)
    warnings = readiness.warnings(builder_of(job)) if job.model else []
    local = not recipe.address and sum(work.size for work in works) <= SMALL_BYTES
    with ExitStack() as stack:
        if not local:
            start_cluster(stack, recipe, works, None)
        works = with_line_numbers(works, local=local)
        results = map_splits(job, dict(enumerate(works)), _try_split, "Checking", local)
    tallies = {source.name: Tally() for source, _ in sides_of(recipe)}
    sizes: dict[str, dict[Side, Counter[str]]] = {name: {} for name in tallies}
    for at, work in enumerate(works):
        for emitted, tally, _ in results[at]:
            tallies[work.source.name].add(tally)
            for side, size in emitted:
                sizes[work.source.name].setdefault(side, Counter()).update(size)
    keys = [keys for at in results for _, _, keys in results[at]]
    is_eval = [works[at].is_eval for at in results for _ in results[at]]
    found = Overlap(rows_of(enumerate(keys)), is_eval, lambda split: files_of(keys[split]))
    kinds = {"duplicates": found.duplicates, "eval_prompts": found.eval_prompts}
    packs = sum(sides["train"]["packs"] for sides in sizes.values() if "train" in sides)
    return DryRun(
        job.recipe,
        tallies,
        sizes,
        {kind: len(rows[0]) for kind, rows in kinds.items()},
        {kind: [case[2:] for case in islice(found.cases(rows), EXAMPLES)] for kind, rows in kinds.items()},
        warnings,
        failure(recipe, tallies, packs if job.model else None),
    )
