"""The versions of a store's format, and how the files of earlier versions differ from today's.

The format version says which raysft can read a store. It is not the revision, which says by which rules the samples
were made. Shards need no upgrade: the same code reads those of every format.
"""

from typing import Any

FORMAT_VERSION = 3
"""This is the latest format, which added images."""
TEXT_FORMAT_VERSION = 2
"""A store without images is written in this format, so that earlier releases can read it."""

_FIRST_REVISION_WITH_PLAIN_SEARCH_KEYS = 5


def upgrade_manifest(data: dict[str, Any]) -> None:
    """Bring the JSON of an older manifest into today's form, in place."""
    # The revision was once among the statistics, and the first stores have none.
    data.setdefault("revision", data.get("statistics", {}).get("revision", 1))


def duplicate_search_key(revision: int, split_names: list[str], are_eval: list[bool]) -> list[Any]:
    """Return the value whose digest named the result of the search for duplicates, in a store of this revision."""
    if revision < _FIRST_REVISION_WITH_PLAIN_SEARCH_KEYS:
        return list(zip(split_names, are_eval, strict=True))
    return split_names


def hashed_revision(revision: int) -> int | str:
    """Return the value that stands for a revision in the names of splits."""
    if revision == 1:  # the first stores hashed raysft's version
        return "0.1.0"
    return revision
