"""`raysft convert steerlm` writes the same files as NeMo's script."""

import gzip
import hashlib
import json
import random

import pytest

from raysft.cli.main import main
from tests.formats.test_trees import message, nested
from tests.support import read_jsonl, write_jsonl


def convert(source, tmp_path, *flags, split_bytes=16_000_000):
    (tmp_path / "recipe.yaml").write_text(f"split_bytes: {split_bytes}\n")
    arguments = [source, "--output-prefix", tmp_path / "out/p", "--recipe", tmp_path / "recipe.yaml", *flags]
    main(["convert", "steerlm", *map(str, arguments)])
    return tmp_path / "out/p_train.jsonl", tmp_path / "out/p_val.jsonl"


def test_trees_are_permuted_flattened_and_labelled_as_nemo_does(cluster, tmp_path, capsys):
    labels = {"humor": {"value": 0.625}, "spam": {"value": 1}, "quality": {"value": 0.875}}
    answers = message("A é", lang="pt-BR", deleted=True), message("A2", {"role": "prompter"}, message("Q2"), labels={})
    trees = [
        {"message_tree_id": tree_id, "prompt": message("Q", *answers, labels=labels, lang="en")}
        for tree_id in range(10)
    ]
    trees[3]["prompt"] = message("Q alone", lang="de")
    trees[4]["prompt"] = message("Q", {"text": "A", "role": "moderator"})
    write_jsonl(tmp_path / "in/a.jsonl", [*trees[:6], "no tree"])
    deep = f'{{"message_tree_id": 9, "prompt": {nested(3000)}}}'
    (tmp_path / "in/b.jsonl.gz").write_bytes(gzip.compress("\n".join([*map(json.dumps, trees[6:9]), deep]).encode()))

    train, val = convert(tmp_path / "in", tmp_path, "--split-ratio", 0.75, "--seed", 4, split_bytes=1000)

    order = list(range(10))
    random.Random(4).shuffle(order)
    paths = {3: 0, 4: 0, 9: 1}
    for file, wanted in ((train, order[:7]), (val, order[7:])):
        assert [row["tree_id"] for row in read_jsonl(file)] == [
            tree_id for tree_id in wanted for _ in range(paths.get(tree_id, 3))
        ]
    rows = read_jsonl(train) + read_jsonl(val)
    ask = {"value": "Q", "from": "User", "label": "quality:4,humor:2,lang:en", "lang": "en"}
    unrated = {"value": "A2", "from": "Assistant", "label": ""}
    assert [row["conversations"] for row in rows if row["tree_id"] == 0] == [
        [ask, {"value": "A é", "from": "Assistant", "label": "lang:pt", "lang": "pt"}],
        [ask, unrated],
        [ask, unrated, {"value": "Q2", "from": "User"}],
    ]
    assert [len(row["conversations"]) for row in rows if row["tree_id"] == 9] == [3000]
    rejects = read_jsonl(tmp_path / "out/p_rejects.jsonl")
    assert [(row["line"], row["reason"]) for row in rejects] == [(5, "unknown_role"), (7, "wrong_type")]
    assert "languages: de, en, pt" in capsys.readouterr().out


def test_a_cut_off_input_writes_nothing(tmp_path, capsys):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(f"{nested(2)}\n".encode() * 5000)[:-6])
    with pytest.raises(SystemExit) as raised:
        convert(tmp_path / "a.jsonl.gz", tmp_path)
    assert raised.value.code == 1 and "a.jsonl.gz: the gzip archive is cut off" in capsys.readouterr().err
    assert not list(tmp_path.glob("out/*"))


def test_the_small_reference_is_reproduced_byte_for_byte(shared, tmp_path):
    written = convert(shared / "expected/steerlm-small.trees.jsonl", tmp_path, "--split-ratio", 0.5)
    for file, side in zip(written, ("train", "val"), strict=True):
        assert file.read_bytes() == (shared / f"expected/steerlm-small_{side}.jsonl").read_bytes()


@pytest.mark.parametrize("case_index", [0, 1])
def test_the_real_references_are_reproduced_byte_for_byte(shared, tmp_path, case_index):
    case = json.loads((shared / "expected/steerlm.json").read_text())[case_index]
    flags = []
    if case_index > 0:  # the first case has the defaults
        for key in ("mask_role", "type", "split_ratio", "seed"):
            flags += [f"--{key.replace('_', '-')}", case[key]]
    written = convert(shared / case["input"], tmp_path, *flags, split_bytes=1_500_000)
    for file, side in zip(written, ("train", "val"), strict=True):
        assert hashlib.sha256(file.read_bytes()).hexdigest() == case[side]["sha256"]
