"""The passes over a split that write its index: the work files that the searches read in place of its records.

`Job.index_files` and `Job.signature_files` say which kinds of file a recipe needs:

| Kind | Holds | Read by |
|---|---|---|
| `keys` | each record's hash, file and line | every search |
| `openings` | each record's first question and system prompt, as hashes | `survey.py` |
| `runs` | the runs of words that its records share | `survey.py` |
| `asked` | the hash of every question of each record | `eval_questions.py` |
| `leaks` | the benchmark questions that its records have | `contamination.py` |
| `signatures`, `questions` | the likeness of each record, and of its first question | `near_duplicates.py` |
"""

import numpy as np

from raysft.curation.keys import SplitKeys
from raysft.curation.likeness import compared_texts, likeness_of, likeness_of_questions
from raysft.curation.questions import openings_of
from raysft.curation.shared_text import RUN_COUNT, RunCounter, SharedText
from raysft.errors import Reject
from raysft.formats.columns.chats import RecordBatch
from raysft.preparing.collector import without_garbage_collection
from raysft.preparing.curating import curated_batches, hash_and_drop
from raysft.preparing.images import SplitImages
from raysft.preparing.plan import Job
from raysft.preparing.searches.contamination import SplitLeaks
from raysft.preparing.searches.eval_questions import encode_questions
from raysft.reading.splits import Split
from raysft.recipe.source import Source
from raysft.store.work import read_sealed, write_sealed
from raysft.types import Record


def write_index(job: Job, source: Source, split: Split, name: str) -> None:
    """Write each of `job.index_files(name)`."""
    files = job.index_files(name)
    benchmark_questions = None if job.recipe.is_eval(source) else job.questions
    needs_records = bool(benchmark_questions or files.keys() & {"openings", "runs", "asked"})
    images = SplitImages(job, source)
    hashes = SplitKeys()
    openings = []
    runs = RunCounter()
    asked = []
    leaks = SplitLeaks()

    with without_garbage_collection():
        for batch in hash_and_drop(job, source, curated_batches(job, source, split, images=images), hashes, {}):
            if not needs_records:  # keys come from the columns, and making objects would cost more than they do
                continue
            records = _records_of(batch)
            if not records:
                continue
            first_number = len(hashes.lines) - len(records)
            if "openings" in files:
                openings.append(openings_of(records).tobytes())
            if "runs" in files:
                by = job.recipe.near_duplicates.by
                runs.add([compared_texts(record, by, job.instructions) for record in records])
            if "asked" in files:
                asked.append(encode_questions(records, first_number, job.instructions))
            if benchmark_questions:
                leaks.add(benchmark_questions.leaks(records), first_number, benchmark_questions, hashes)

    images.save_stamps(name)
    if "openings" in files:
        write_sealed(job.folder, files["openings"], b"".join(openings))
    if "runs" in files:
        write_sealed(job.folder, files["runs"], runs.counts().tobytes())
    if "asked" in files:
        write_sealed(job.folder, files["asked"], b"".join(asked))
    if "leaks" in files:
        write_sealed(job.folder, files["leaks"], leaks.to_bytes())
    write_sealed(job.folder, files["keys"], hashes.to_bytes())


def write_signatures(job: Job, source: Source, split: Split, name: str) -> None:
    """Write each of `job.signature_files(name)`. This second pass needs the text that all splits share."""
    files = job.signature_files(name)
    shared = SharedText(np.frombuffer(read_sealed(job.folder, job.shared_text_file), RUN_COUNT))
    by = job.recipe.near_duplicates.by
    of_records = []
    of_questions = []

    with without_garbage_collection():
        for batch in curated_batches(job, source, split):
            records = _records_of(batch)
            if not records:
                continue
            of_records.append(likeness_of(records, by, job.instructions, shared).tobytes())
            if "questions" in files:
                of_questions.append(likeness_of_questions(records, job.instructions, shared).tobytes())

    write_sealed(job.folder, files["signatures"], b"".join(of_records))
    if "questions" in files:
        write_sealed(job.folder, files["questions"], b"".join(of_questions))


def _records_of(batch: RecordBatch) -> list[Record]:
    """Return the batch's well-formed records as objects."""
    return [entry.record for entry in batch.all_entries() if not isinstance(entry.record, Reject)]
