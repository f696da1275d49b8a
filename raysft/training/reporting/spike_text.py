"""The lines that name a run's spikes and records, with the commands that show them.

A line number or a pack id means something only in the store that the step read. So a command is printed only while
that store is still the one in its folder.
"""

import os
import shlex
from typing import Any

from raysft import files
from raysft.console import counted, printable
from raysft.errors import RaysftError
from raysft.store.manifest import read_manifest
from raysft.store.reader import Store
from raysft.training.reporting.spikes import Spike

_MOST_SPIKES = 10


def describe_spikes(spikes: list[Spike], store: Store, run: str) -> list[str]:
    """Return the lines that end a run. They name the highest spikes, in the order of their steps."""
    if not spikes:
        return ["No step spiked."]
    highest = sorted(spikes, key=lambda spike: -spike.excess)[:_MOST_SPIKES]
    lines = [f"{counted(len(spikes), 'step')} spiked:"]
    if len(highest) < len(spikes):
        lines = [f"{counted(len(spikes), 'step')} spiked. These are the {len(highest)} highest:"]
    present_fingerprint = _present_fingerprint(store)
    for spike in sorted(highest, key=lambda spike: spike.step):
        is_present = spike.fingerprint == present_fingerprint
        lines.append(_heading(spike))
        if spike.records:
            lines += [_record_line(record, store, is_present=is_present) for record in spike.records]
        elif is_present:  # an earlier release logged only the step's packs
            lines.append(f"  {_inspect(store)} --step {spike.step} --run {_quoted(files.redact(run))}")
    return lines + _notes(store)


def describe_records(records: list[dict[str, Any]], store: Store) -> list[str]:
    """Return the lines that name some records of this store."""
    is_present = store.fingerprint == _present_fingerprint(store)
    return [_record_line(record, store, is_present=is_present) for record in records] + _notes(store)


def _present_fingerprint(store: Store) -> str | None:
    """Return the fingerprint of what the store's folder holds now, or None if it has no sound manifest."""
    try:
        return read_manifest(store.path).fingerprint
    except RaysftError:
        return None


def _heading(spike: Spike) -> str:
    heading = f"step {spike.step:,}: loss {spike.loss:.4f}"
    if spike.jumped_from is not None:
        heading += f", up from {spike.jumped_from:.4f}"
    if spike.may_have_more:
        return f"{heading}, with {len(spike.records)} or more outliers"
    if spike.jumped_from is None:
        return f"{heading}, with {counted(len(spike.records), 'outlier')}"
    return heading


def _record_line(record: dict[str, Any], store: Store, *, is_present: bool) -> str:
    loss = f"  loss {record['loss']:7.4f}"
    file_and_line = _quoted(f"{record['source']}:{record['line']}")
    if is_present:
        return f"{loss}  {_inspect(store)} --line {file_and_line}"
    return f"{loss}  {file_and_line}, as it was before the store changed"


def _notes(store: Store) -> list[str]:
    if store.manifest.recipe.get("concat_docs"):
        return ["`concat_docs` joined documents. A line is that of the first in its sample, and any may be at fault."]
    return []


def _inspect(store: Store) -> str:
    return f"raysft inspect {_quoted(files.redact(store.path))}"


def _quoted(text: str) -> str:
    """Return a shell word that gives the text. One with control characters has their bytes as escapes, in $'...'."""
    if printable(text) == text and "\n" not in text and "\t" not in text:
        return shlex.quote(text)
    escaped = ""
    for character in text:
        if character.isprintable() and character not in "\\'!":
            escaped += character
        else:
            escaped += "".join(f"\\{byte:03o}" for byte in os.fsencode(character))
    return f"$'{escaped}'"
