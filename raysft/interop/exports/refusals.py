"""Refuse a store that has a feature which another trainer cannot carry, such as fractional weights or images.

A feature is refused by name, with a remedy. It is never rounded or dropped.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from raysft.errors import RaysftError
from raysft.objectives import OBJECTIVES
from raysft.store.reader import Store

_PLAIN_EXPORT = "`raysft export` without --for writes them as columns"


@dataclass(frozen=True)
class Feature:
    describe: Callable[[Store], str | None]
    """It returns words for what the store has of this feature, or None if the store has none."""
    remedy: str


def _describe_groups(store: Store) -> str | None:
    if not OBJECTIVES[store.objective].has_groups:
        return None
    return f"groups of scored answers (`objective: {store.objective}`)"


def _describe_weights(store: Store) -> str | None:
    if not store.manifest.weighted:
        return None
    tallies = store.manifest.statistics.get("sources", {})
    names = [name for name, tally in tallies.items() if tally["counts"].get("weighted")]
    return f"fractional or other loss weights that are not 0 or 1 (in {', '.join(names) or 'its samples'})"


def _describe_fields(store: Store) -> str | None:
    if not store.manifest.fields:
        return None
    return f"fields that travel with each sample ({', '.join(store.manifest.fields)})"


def _describe_images(store: Store) -> str | None:
    return "images" if store.has_images else None


def _describe_trees(store: Store) -> str | None:
    return "token trees" if store.layout == "tree" else None


FEATURES = {
    "groups": Feature(
        _describe_groups, f"Prepare it with `--objective sft`, which keeps the good answers; {_PLAIN_EXPORT}."
    ),
    "weights": Feature(
        _describe_weights, "Use `--for verl` or `raysft train`, or prepare it from data with weights of 0 and 1."
    ),
    "fields": Feature(_describe_fields, f"Prepare it from data without them; {_PLAIN_EXPORT}."),
    "images": Feature(_describe_images, f"Use `raysft train`; {_PLAIN_EXPORT}."),
    "trees": Feature(_describe_trees, "Prepare it with `--layout flat`."),
}


def check_carried(store: Store, trainer: str, carries: Collection[str] = ()) -> None:
    """Raise if the store has any of `FEATURES` that is not among those that the trainer `carries`."""
    problems = []
    for name, feature in FEATURES.items():
        description = feature.describe(store)
        if description and name not in carries:
            problems.append(f"the store has {description}, which {trainer} cannot carry. {feature.remedy}")
    if problems:
        raise RaysftError("\nAlso, ".join(problems))
