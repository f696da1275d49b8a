"""Check, before `prepare` does any work, that it may write over what its `--out` folder holds."""

from typing import Any

import orjson

from raysft import files
from raysft.errors import RaysftError
from raysft.preparing.plan import Job
from raysft.store.manifest import MANIFEST, REJECTS, Manifest, read_manifest
from raysft.store.work import INDEX

_ABSENT = object()
"""A store lacks any newer option that is at its default."""


def existing_manifest(store: str) -> Manifest | None:
    """Return the folder's manifest, if it has one. Raise if a store would replace a file that raysft did not write."""
    if files.info(files.join(store, MANIFEST)):
        return read_manifest(store)
    if files.info(files.join(store, REJECTS)) and not files.info(files.join(store, INDEX)):
        raise RaysftError(
            f"{files.redact(store)} has a {REJECTS} that raysft did not write. Give --out another folder."
        )
    return None


def refuse_other_options(job: Job, old: Manifest | None) -> None:
    """Raise if the store was prepared with other options than the job's, unless it is to be overwritten."""
    if old is None or job.recipe.overwrite:
        return
    differences = []
    for key in sorted(job.options.keys() | old.options.keys()):
        old_value = old.options.get(key, _ABSENT)
        new_value = job.options.get(key, _ABSENT)
        if key == "date" and _ABSENT in (old_value, new_value):  # there is a date only while the template reads one
            continue
        if old_value != new_value:
            differences.append(_describe_difference(old, key, old_value, new_value))
    if differences:
        raise RaysftError(
            f"{files.redact(job.folder.location)} was prepared with {'; '.join(differences)}. "
            "Give --overwrite to replace it, or --out another folder."
        )


def _describe_difference(old: Manifest, key: str, old_value: Any, new_value: Any) -> str:
    # The values of these two options are checksums, which would tell the user nothing.
    if key == "tokenizer":
        return f"another tokenizer (that of {old.recipe['model']}, as it was)"
    if key == "chat_template":
        template = old.recipe["chat_template"] or f"that of {old.recipe['model']}"
        return f"another chat template ({template}, as it was)"
    return f"{key} {_describe_value(old_value)}, not {_describe_value(new_value)}"


def _describe_value(value: Any) -> str:
    return "at its default" if value is _ABSENT else orjson.dumps(value).decode()
