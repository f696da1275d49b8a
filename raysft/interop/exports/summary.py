"""Write the summary that `raysft export --for` prints when it has finished."""

import posixpath

from raysft import files
from raysft.console import counted
from raysft.interop.exports.advice import serving_notes, start_model_command, start_model_reason, tokenizer_contents
from raysft.interop.exports.run import Export
from raysft.interop.exports.tokenizer import TOKENIZER
from raysft.interop.exports.trainer import SPLITS
from raysft.types import Side

_LEAST_GOOD_FILL = 0.97
"""The user is told of packs that are emptier than this."""


def local_folder(export: Export) -> str:
    """Return where the trainer will find the export. Trainers read local files, so a remote one is to be copied."""
    folder = export.job.folder
    if not files.is_url(folder):
        return folder
    path = files.redact(folder).partition("?")[0]
    return "./" + posixpath.basename(path.rstrip("/"))


def export_summary(export: Export) -> str:
    job = export.job
    lines = [_side_line(export, side) for side in export.counts]
    passes = job.passes_by_source()
    if any(count != 1 for count in passes.values()):
        lines += [f"source     {name}: {count:,.2f} times" for name, count in passes.items()]
    lines.append(f"{TOKENIZER:<10} {tokenizer_contents(job)}")
    lines += [f"note       {note}" for note in _notes(export)]
    if job.start_model:
        command = start_model_command(job, local_folder(export), job.store.model)
        lines += [start_model_reason(job), f"  {command}"]
    return "\n".join(lines)


def _side_line(export: Export, side: Side) -> str:
    job = export.job
    counts = export.counts[side]
    samples = counted(counts["samples"], "sample")
    if job.trainer.takes_packs(job.settings):
        length = job.settings.pack_length
        fill = counts["room"] / counts["rows"] / length
        samples += f" in {counted(counts['rows'], 'pack')} of {length:,}, {fill:.1%} full"
    return (
        f"{SPLITS[side]:<10} {samples}; {counts['tokens']:,} tokens, "
        f"{counts['trained_tokens']:,} trained; {counted(counts['files'], 'file')}"
    )


def _notes(export: Export) -> list[str]:
    job = export.job
    notes = []
    if job.trainer.takes_packs(job.settings):
        length = job.settings.pack_length
        counts = export.counts["train"]
        if counts["room"] < _LEAST_GOOD_FILL * (counts["rows"] - 1) * length:  # the last pack may be nearly empty
            notes.append(f"The samples are too long to fill packs of {length:,}. Try --pack-length {4 * length}.")
    notes += serving_notes(job)
    if files.is_url(job.folder):
        notes.append(f"{job.trainer.title} reads local files. Copy or mount the export at {local_folder(export)}.")
    return notes
