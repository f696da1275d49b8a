"""The rule for near-duplicates: two records have similar texts, similar answers and the same facts.

The texts must be similar as a whole and also in their varying words (see `varying.py`), so that a shared instruction
makes no records alike. The facts are what a small change reverses: numbers, signs, operators and images; and for scored
answers, the scores and the prompt. A record's likeness is the row that holds all this, so a comparison needs no text.
"""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from raysft.curation.minhash import SIGNATURE_BYTES, estimate_jaccard, joint_signatures, minima_of, signatures_of
from raysft.curation.questions import InstructionHashes, document_of, image_marks, normalise_question, question_of
from raysft.curation.shared_text import SharedText
from raysft.curation.texts import prompt_and_answer
from raysft.curation.varying import MarkedText, varying_in_question, varying_in_record
from raysft.curation.words import Words, words_of
from raysft.types import Chat, Record

_ANSWER_BYTES = 32
_ANSWER_THRESHOLD = 0.3
"""This keeps different answers to one long passage apart. It is loose, since so few permutations estimate roughly."""
LIKENESS = np.dtype([("signature", "u1", SIGNATURE_BYTES), ("answer", "u1", _ANSWER_BYTES), ("facts", "<u8")])
"""The signature of a whole record, a shorter one of its answers alone, and the hash of its facts."""

_FACT = re.compile(
    r"[\d+^=<>×÷−≤≥≠%*/-](?:"
    r"(?<=\d)(?:[.,]?\d)*"  # the rest of a number
    r"|(?<![*/-])"  # any sign but a star, a slash or a hyphen, which are operators only
    r"|(?= ?[\d(])"  # before a number or a bracket,
    r"|(?<=\b\w.)(?=\w\b)|(?<=\b\w .)(?= \w\b)"  # or between two single letters
    r")"
)


def compared_texts(record: Record, by: str, instructions: InstructionHashes) -> tuple[str, str]:
    """Return the record's prompt, after any document that it is about, and its answers. `texts.py` explains `by`."""
    prompt, answer = prompt_and_answer(record, by)
    document = document_of(record, instructions)
    if document:
        prompt = f"{document}\n{prompt}"
    return prompt, answer


def likeness_of(records: Sequence[Record], by: str, instructions: InstructionHashes, shared: SharedText) -> NDArray:
    """Return a row of `LIKENESS` for each record."""
    prompt_texts = []
    answer_texts = []
    fact_hashes = []
    for record in records:
        prompt, answer = compared_texts(record, by, instructions)
        facts = _FACT.findall(prompt) + _FACT.findall(answer) + image_marks(record)
        scores = _scores_of(record)
        if scores:
            facts += [normalise_question(prompt), repr(scores)]
            if answer:
                prompt = ""  # it is a fact now, so only the answers are left to be similar
        prompt_texts.append(prompt)
        answer_texts.append(answer)
        fact_hashes.append(xxh3_64_intdigest(" ".join(facts).encode(errors="surrogatepass")))

    prompts = _HashedTexts(prompt_texts, shared)
    answers = _HashedTexts(answer_texts, shared)
    whole_minima = np.minimum(prompts.minima, answers.minima)
    varying_minima = whole_minima.copy()
    with_shared_words = np.union1d(prompts.with_shared_words, answers.with_shared_words)
    if len(with_shared_words):
        varying_words: list[NDArray] = []  # each record's prompt, and then its answer
        for index in with_shared_words:
            varying_words += varying_in_record(prompts.marked(index), answers.marked(index))
        minima = minima_of(Words.concatenate(varying_words))
        varying_minima[with_shared_words] = np.minimum(minima[::2], minima[1::2])

    rows = np.zeros(len(records), LIKENESS)
    rows["signature"] = joint_signatures(whole_minima, varying_minima)
    rows["answer"] = signatures_of(answers.minima)[:, :_ANSWER_BYTES]
    rows["facts"] = np.array(fact_hashes, np.uint64)
    return rows


def likeness_of_questions(records: Sequence[Record], instructions: InstructionHashes, shared: SharedText) -> NDArray:
    """Return a row of `LIKENESS` for each record's first question alone."""
    questions = _HashedTexts([question_of(record, instructions) for record in records], shared)
    varying_minima = questions.minima.copy()
    if len(questions.with_shared_words):
        varying_words = [varying_in_question(questions.marked(index)) for index in questions.with_shared_words]
        varying_minima[questions.with_shared_words] = minima_of(Words.concatenate(varying_words))
    rows = np.zeros(len(records), LIKENESS)
    rows["signature"] = joint_signatures(questions.minima, varying_minima)
    return rows


def similarity_of(left: NDArray, right: NDArray) -> NDArray[np.float64]:
    """Return the similarity of each pair of `LIKENESS` rows, or 0 where their facts or answers keep them apart."""
    have_same_facts = left["facts"] == right["facts"]
    have_similar_answers = estimate_jaccard(left["answer"], right["answer"]) >= _ANSWER_THRESHOLD
    similarity = estimate_jaccard(left["signature"], right["signature"])
    return np.where(have_same_facts & have_similar_answers, similarity, 0.0)


class _HashedTexts:
    """A batch of texts, with the MinHash minima of each and the words that each shares with other records."""

    def __init__(self, texts: Sequence[str], shared: SharedText) -> None:
        self._words = words_of(texts)
        self._sharers = shared.sharers(self._words)
        self.minima = minima_of(self._words)
        self.with_shared_words = np.unique(self._words.texts_at(np.flatnonzero(self._sharers)))
        """The indices of the texts that have any shared word."""

    def marked(self, index: int) -> MarkedText:
        start, end = self._words.starts[index : index + 2]
        return MarkedText(self._words.hashes[start:end], self._sharers[start:end])


def _scores_of(record: Record) -> list[float]:
    if isinstance(record, Chat):
        return [answer.score for answer in record.answers or ()]
    if record.score is None:
        return []
    return [record.score]
