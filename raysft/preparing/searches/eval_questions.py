"""The search for training records that share a question with the evaluation data.

A question is shared if it opens one of the two records, and is any user's turn of the other. An image is shared
wherever it stands. One stage collects the questions of the evaluation data, and a second looks up those of every
training record among them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raysft.accounting.tally import EXAMPLES
from raysft.cluster.executor import Executor
from raysft.curation.questions import InstructionHashes, image_marks, later_questions, question_hash, question_of
from raysft.curation.sorted_hashes import SortedHashes, opens_group
from raysft.preparing.searches.shares import Collision, DropFiles, FileLine, Shares
from raysft.types import Omission, Record

_QUESTION = np.dtype([("hash", "<u8"), ("number", "<i4"), ("opens", "?")])
"""A row of a split's `asked` file: a question, the number of its record, and whether it opens that record."""
_EVAL_QUESTION = np.dtype([("hash", "<u8"), ("opens", "?"), ("split", "<i4"), ("file", "<i4"), ("line", "<i8")])


class SharedQuestions(NamedTuple):
    """The training records that share a question with the evaluation data."""

    total: int
    """This counts even those that `keep_eval_prompts` keeps, or that were dropped already."""
    examples: list[Collision]
    drop_files: DropFiles


class _LookUpStage(NamedTuple):
    shares: Shares
    eval_questions: NDArray
    """One row of `_EVAL_QUESTION` for each hash, in ascending order."""


def encode_questions(records: Sequence[Record], first_number: int, instructions: InstructionHashes) -> bytes:
    """Return the rows of a split's `asked` file for a batch of its records."""
    rows = []
    for number, record in enumerate(records, first_number):
        rows.append((question_hash(question_of(record, instructions)), number, True))
        for mark in image_marks(record)[1:]:  # the first image is the record's question
            rows.append((question_hash(mark), number, True))
        for text in later_questions(record, instructions):
            rows.append((question_hash(text), number, False))
    return np.array(rows, _QUESTION).tobytes()


def eval_prompt_omission(eval_record: FileLine, *, is_exact: bool) -> Omission:
    """Return why a training record that has this evaluation record's question is left out."""
    how = "also" if is_exact else "nearly"
    detail = (
        f"its question is {how} that of {eval_record}, which is evaluation data. `keep_eval_prompts: true` keeps it."
    )
    return Omission("eval_prompt", detail)


def find_shared_questions(shares: Shares, executor: Executor) -> SharedQuestions:
    label = "evaluation questions to be looked up"
    eval_questions = np.concatenate(executor.map(_collect_eval_questions, shares, shares.all, label))
    if not len(eval_questions):
        return SharedQuestions(0, [], {})
    # Keep one row for each question: one that opens a record, if any does.
    eval_questions = eval_questions[np.lexsort((~eval_questions["opens"], eval_questions["hash"]))]
    eval_questions = eval_questions[opens_group(eval_questions["hash"])]

    total = 0
    examples: list[Collision] = []
    drop_files: DropFiles = {}
    for result in executor.map(_look_up_questions, _LookUpStage(shares, eval_questions), shares.all, label):
        total += result.total
        examples += result.examples
        drop_files |= result.drop_files
    return SharedQuestions(total, examples[:EXAMPLES], drop_files)


def _read_questions(shares: Shares, split: int) -> NDArray:
    return np.frombuffer(shares.read(split, "asked"), _QUESTION)


def _collect_eval_questions(shares: Shares, share: int) -> NDArray:
    parts = [np.empty(0, _EVAL_QUESTION)]
    for split, keys, _ in shares.read_keyed_splits(shares.splits_in(share)):
        questions = _read_questions(shares, split)
        questions = questions[keys["held_out"][questions["number"]]]
        rows = np.empty(len(questions), _EVAL_QUESTION)
        rows["hash"] = questions["hash"]
        rows["opens"] = questions["opens"]
        rows["split"] = split
        rows["file"] = keys["file"][questions["number"]]
        rows["line"] = keys["line"][questions["number"]]
        parts.append(rows)
    return np.concatenate(parts)


def _look_up_questions(stage: _LookUpStage, share: int) -> SharedQuestions:
    shares = stage.shares
    eval_hashes = SortedHashes(stage.eval_questions["hash"])
    locate = shares.locator()
    total = 0
    examples: list[Collision] = []
    drops: dict[int, dict[int, Omission]] = {}
    for split, keys, is_kept in shares.read_keyed_splits(shares.splits_in(share)):
        questions = _read_questions(shares, split)
        indices, rows = eval_hashes.find(questions["hash"])
        questions = questions[indices]
        matches = stage.eval_questions[rows]
        is_shared = (questions["opens"] | matches["opens"]) & ~keys["held_out"][questions["number"]]
        numbers, first_of_record = np.unique(questions["number"][is_shared], return_index=True)

        total += len(numbers)
        drops[split] = {}
        for number, match in zip(numbers.tolist(), matches[is_shared][first_of_record], strict=True):
            eval_record = locate(int(match["split"]), int(match["file"]), int(match["line"]))
            if is_kept[number] and not shares.job.recipe.keep_eval_prompts:
                drops[split][number] = eval_prompt_omission(eval_record, is_exact=True)
            if len(examples) < EXAMPLES:
                location = locate(split, int(keys["file"][number]), int(keys["line"][number]))
                examples.append(Collision(split, number, location, eval_record))
    return SharedQuestions(total, examples, shares.write_drops(drops))
