"""A user's Ray Dataset gives the same records as a file of its rows, however it is divided into blocks."""

import numpy as np
import pandas as pd
import pytest
import ray

import raysft
from raysft.formats.entries import parse_split
from raysft.formats.load_recipe import load_recipe
from raysft.preparing.inputs.user_dataset import dataset_units
from raysft.types import Tokens
from tests.formats.test_trees import ROOT, flat, shape
from tests.reading.entries import parsed, records
from tests.support import chat, write_jsonl


def read(dataset, split_bytes=400):
    recipe = load_recipe(sources=[dataset], split_bytes=split_bytes)
    units = dataset_units(dataset, recipe.sources[0], recipe)
    splits = [unit.fetch() for unit in units]
    assert [(split.index, split.size) for split in splits] == [(index, unit.size) for index, unit in enumerate(units)]
    return splits, [entry for split in splits for entry in parse_split(split, recipe.sources[0], recipe)]


def test_a_dataset_gives_the_records_of_its_file_in_the_same_splits_for_any_blocks(cluster, tmp_path):
    rows = [chat(f"question {index}", "answer") for index in range(30)]
    rows[7]["messages"][1]["weight"] = 0
    rows[20]["messages"][0]["role"] = "nobody"
    dataset = ray.data.from_items(rows, override_num_blocks=7)
    splits, entries = read(dataset)
    assert len(splits) > 3 and [split.digest for split in splits] == [
        split.digest for split in read(ray.data.from_items(rows, override_num_blocks=2))[0]
    ]
    assert not any(excerpt.data for split in splits for excerpt in split.excerpts)  # there is no JSON to parse
    assert [entry.line for entry in entries] == list(range(1, 31))
    wanted = records(write_jsonl(tmp_path / "a.jsonl", rows))
    assert [getattr(entry.record, "reason", entry.record) for entry in entries] == wanted
    assert not dataset.context.execution_options.preserve_order


def test_arrays_in_a_data_frame_are_token_ids(cluster):
    frame = pd.DataFrame({"prompt": [np.array([5, 6]), np.array([1])], "completion": [np.array([7]), np.array([2])]})
    assert [entry.record for entry in read(ray.data.from_pandas(frame))[1]] == [Tokens([5, 6], [7]), Tokens([1], [2])]


def test_a_flat_table_in_a_dataset_is_rebuilt_across_blocks(cluster, tmp_path):
    _, entries = read(ray.data.from_items(flat(ROOT, "a") + flat(ROOT, "b"), override_num_blocks=3))
    wanted = shape(parsed(tmp_path, ROOT))
    assert [(entry.line, shape(entry.record)) for entry in entries] == [(1, wanted), (9, wanted)]


@pytest.mark.parametrize("are_pairs", [True, False], ids=["pairs", "scored answers"])
def test_an_edit_to_a_late_row_of_a_preference_dataset_reaches_the_store(cluster, tiny_tokenizer, tmp_path, are_pairs):
    def prepare(last_answer):
        rows = []
        for index in range(60):
            answer = last_answer if index == 59 else "fox"
            if are_pairs:
                rows.append({"prompt": f"question {index}", "chosen": answer, "rejected": "no"})
            else:
                rows += [chat(f"question {index}", answer, score=2), chat(f"question {index}", "no", score=1)]
        settings = {"model": tiny_tokenizer, "objective": "preference", "split_bytes": 2000, "out": tmp_path / "store"}
        store = raysft.prepare(sources=[ray.data.from_items(rows)], **settings)
        assert store.counts["kept"] == 60 and len(store.shards()) > 1
        return {sample.ids.tobytes() for sample in store.samples()}

    before = prepare("fox")
    after = prepare("dog")
    assert len(before - after) == len(after - before) == 1
