"""What the scripts in this folder share. Each runs with its trainer installed, and says what that would train on."""

import json
import sys
import tempfile
from pathlib import Path

import torch


def sequences(inputs, labels, weights, starts):
    """A flat batch as the model meets it: for each stretch that attends to itself alone, its inputs, the token that
    is to follow each, and that one's loss weight."""
    ends = [*starts[1:], len(inputs)]
    columns = [torch.as_tensor(column).tolist() for column in (inputs, labels, weights)]
    return [[column[start:end] for column in columns] for start, end in zip(starts, ends, strict=True)]


def as_transformers_reads(batch):
    """The sequences of a batch with unshifted labels, which has `position_ids` that restart or an `attention_mask`."""
    all_sequences = []
    for row, ids in enumerate(batch["input_ids"]):
        labels = torch.cat([batch["labels"][row][1:], torch.tensor([-100])])
        if "position_ids" in batch:
            starts = (batch["position_ids"][row] == 0).nonzero().flatten().tolist()
        else:
            assert batch["attention_mask"][row][labels != -100].all() and batch["attention_mask"][row][0]
            starts = [0]
        all_sequences += sequences(ids, labels, labels != -100, starts)
    return all_sequences


def new_folder():
    """A folder for what the trainer saves, in the test's own."""
    return tempfile.mkdtemp(prefix="saved-", dir=Path.cwd())


def answer(load):
    """Call `load(config, model)` for each printed config of the request, and write what they give in its place."""
    file = Path(sys.argv[1])
    request = json.loads(file.read_text())
    file.write_text(json.dumps([load(config, request["model"]) for config in request["configs"]]))
