"""Making a sample of a record that is tokenized already."""

from itertools import groupby

import numpy as np

from raysft.errors import Reject
from raysft.types import Sample, Target, Tokens


def sample_of_tokens(record: Tokens, vocab_size: int) -> Sample:
    """Return the prompt and the completion as one sample. Raise `Reject` for an id that the tokenizer lacks."""
    ids = record.prompt + record.completion
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        wrong_id = min(ids) if min(ids) < 0 else max(ids)
        raise Reject(
            "bad_token_id", f"id {wrong_id} is not among the tokenizer's {vocab_size:,}. Name the --model that made it."
        )
    start = len(record.prompt)
    if not record.weights:
        return Sample(np.array(ids, np.int32), [(start, len(ids), 1.0)])
    targets: list[Target] = []
    for weight, equal_weights in groupby(record.weights):
        end = start + len(list(equal_weights))
        if weight:
            targets.append((start, end, weight))
        start = end
    return Sample(np.array(ids, np.int32), targets)
