"""Telling an instruction from a question, so that records with one instruction do not count as asking the same thing.

A first user turn such as `Summarize this.` is an instruction if each system prompt that comes with it holds another
document. A stock persona is no document, since it comes with many different questions.
"""

import numpy as np
from numpy.typing import NDArray

OPENING = np.dtype([("question", "<u8"), ("system", "<u8")])
"""The hashes of a record's first question and of its system prompt. Both are 0 where it has no system prompt."""

_DOCUMENT_RATIO = 4
"""A system prompt is a document if its question has this many times as many system prompts as it has questions."""

# An instruction needs this many documents, and documents for this fraction of its source's records.
_FEWEST_DOCUMENTS = 5
_LEAST_FRACTION = 0.01
# These hold instead in a source that is mostly ordinary questions.
_FEWEST_DOCUMENTS_AMONG_QUESTIONS = 50
_LEAST_FRACTION_AMONG_QUESTIONS = 0.05


def instructions_among(openings: NDArray) -> set[int]:
    """Return the hashes of the questions that are instructions, given the `OPENING` of each of a source's records.

    Together they must be most of the source, or each a good part of a large one. So a question that is merely popular
    stays a question, even where each system prompt has another date.
    """
    if len(np.unique(openings["system"])) < _FEWEST_DOCUMENTS:
        return set()
    has_system = openings["system"] != 0
    pairs = np.unique(openings[has_system])
    record_count = len(pairs) + np.count_nonzero(~has_system)

    questions, question_of_pair, systems_per_question = np.unique(
        pairs["question"], return_inverse=True, return_counts=True
    )
    _, system_of_pair, questions_per_system = np.unique(pairs["system"], return_inverse=True, return_counts=True)
    has_document = systems_per_question[question_of_pair] >= _DOCUMENT_RATIO * questions_per_system[system_of_pair]
    document_counts = np.bincount(question_of_pair[has_document], minlength=len(questions))

    is_instruction = document_counts >= max(_FEWEST_DOCUMENTS, _LEAST_FRACTION * record_count)
    if document_counts[is_instruction].sum() < record_count / 2:
        fewest = max(_FEWEST_DOCUMENTS_AMONG_QUESTIONS, _LEAST_FRACTION_AMONG_QUESTIONS * record_count)
        is_instruction = document_counts >= fewest
    return set(questions[is_instruction].tolist())
