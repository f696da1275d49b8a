"""Every shape of preference data, as groups of scored answers."""

import csv
import random

import pytest

import raysft
from raysft.errors import RaysftError
from raysft.store.summary import store_summary
from tests.groups import prepared, reasons, scored
from tests.support import chat, stock_template, write_jsonl

END = "<|im_end|>"


def said(role, content, **keys):
    return {"role": role, "content": content, **keys}


ASK = said("user", "Q")
YES = said("assistant", "yes")
NO = said("assistant", "no")
CALL = said("assistant", "", tool_calls=[{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}])


@pytest.fixture
def prepare(tmp_path, tiny_tokenizer):
    def run(rows, objective="preference", **keys):
        source = write_jsonl(tmp_path / "a.jsonl", rows) if isinstance(rows, list) else rows
        return prepared(tmp_path / "store", [source], tiny_tokenizer, objective=objective, overwrite=True, **keys)

    return run


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "yes", "rejected": "no"},
        {"prompt": [ASK], "chosen": [YES], "rejected": [NO]},
        {"chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"prompt": "Q", "chosen": [ASK, YES], "rejected": [ASK, NO], "messages": [ASK, YES]},
        {"chosen": "\n\nHuman: Q\n\nAssistant: yes", "rejected": "\n\nHuman: Q\n\nAssistant: no"},
        {"input": {"messages": [ASK]}, "preferred_output": [YES], "non_preferred_output": [NO]},
        {"instruction": "Q", "input": "", "chosen": "yes", "rejected": "no"},
        {"question": "Q", "chosen_response": "yes", "rejected_response": "no"},
        {"messages": [ASK, YES], "rejected_response": "no"},
        {"messages": [ASK, YES], "rejected_messages": [ASK, NO]},
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "yes"},
            "rejected": {"from": "gpt", "value": "no"},
        },
        {"instruction": "Q", "completions": [{"response": "yes", "score": 1}, {"response": "no", "score": 0}]},
        {"prompt": "Q", "responses": ["yes", "no"], "scores": [1, 0]},
        {"Prompt": "Q", "Responses": [{"Text": "yes", "overallScore": 1}, {"Text": "no", "overall_score": 0}]},
    ],
)
def test_every_shape_of_a_pair_gives_the_same_group(prepare, row):
    context = f"<|im_start|>user\nQ{END}\n<|im_start|>assistant\n"
    assert scored(prepare([row]), whole=True) == [[(1, f"{context}«yes{END}»\n"), (0, f"{context}«no{END}»\n")]]
    good, bad = scored(prepare([row], "binary"))
    assert (good, bad) == ([(1, "yes" + END)], [(0, "no" + END)])


def test_a_pair_keeps_its_own_scores_and_ranks_count_downward(prepare):
    rows = [
        {"prompt": "Q", "chosen": "yes", "rejected": "no", "score_chosen": 8.5, "score_rejected": 3},
        {"prompt": "R", "answers": [{"text": text, "rank": rank} for text, rank in zip("abc", (2, 1, 3), strict=True)]},
    ]
    rows[1]["good_natured"] = True  # as Nectar has it
    assert [[score for score, _ in group] for group in scored(prepare(rows))] == [[8.5, 3], [-2, -1, -3]]


def turn(role, text, *replies, **keys):
    return {"message_id": text, "role": role, "text": text, "replies": list(replies), **keys}


def test_openassistant_gives_a_group_at_every_depth(prepare):
    deeper = turn("prompter", "more", turn("assistant", "X", rank=1), turn("assistant", "Y", rank=0))
    answers = turn("assistant", "A", deeper, rank=0), turn("assistant", "B", rank=1), turn("assistant", "C")
    store = prepare([{"message_tree_id": "t", "prompt": turn("prompter", "Hi", *answers)}])
    assert scored(store) == [[(0, "A" + END), (-1, "B" + END)], [(-1, "X" + END), (0, "Y" + END)]]
    assert all(f"\nA{END}\n<|im_start|>user\nmore" in text for _, text in scored(store, whole=True)[1])
    assert reasons(store) == ["no_score"]
    assert store.counts["tokens"] < max(sample.length for sample in store.samples()) + 20


def rated_rows(prompts=30):
    rows = [
        {"prompt": f"question {index}", "response": f"answer {index} {rating}", "helpfulness": rating}
        for index in range(prompts)
        for rating in range(3)
    ]
    random.Random(0).shuffle(rows)
    return rows


def assert_gathered(store, prompts=30):
    expected = [[(rating, f"answer {index} {rating}{END}") for rating in range(3)] for index in range(prompts)]
    assert sorted(map(sorted, scored(store))) == sorted(expected)


def test_rows_that_share_a_prompt_are_a_group_wherever_they_lie(prepare, tmp_path, tiny_tokenizer):
    rows = rated_rows()
    write_jsonl(tmp_path / "in/a.jsonl", rows[:40])
    with open(tmp_path / "in/b.csv", "w", newline="") as file:
        csv.writer(file).writerows([map(str.title, rows[0]), *(row.values() for row in rows[40:])])
    store = prepare(str(tmp_path / "in"), split_bytes=900)
    assert len(store.shards()) > 3
    assert_gathered(store)
    keys = {"model": tiny_tokenizer, "objective": "preference", "split_bytes": 900}
    assert_gathered(raysft.prepare(sources=[rows], out=tmp_path / "list", **keys))


def test_a_dataset_is_gathered_too_and_the_pipeline_has_the_groups(cluster, tmp_path, tiny_tokenizer):
    import ray.data

    keys = {"model": tiny_tokenizer, "objective": "preference", "split_bytes": 2000, "max_length": 256}
    assert_gathered(raysft.prepare(sources=[ray.data.from_items(rated_rows())], out=tmp_path / "store", **keys))
    packs = raysft.pipeline(sources=[write_jsonl(tmp_path / "a.jsonl", rated_rows())], **keys)
    tables = packs.iter_batches(batch_size=2, batch_format="pyarrow")
    assert sum(raysft.Collator(0)(table)["pairs"].shape[1] for table in tables) == 90


def test_labels_and_verdicts_are_groups_of_one(prepare):
    rows = [{"prompt": "Q", "completion": "yes", "label": True}, {"messages": [ASK, NO], "kto_tag": False}]
    store = prepare([*rows, chat("Q", "unrated")], "binary")
    assert scored(store) == [[(1, "yes" + END)], [(0, "no" + END)]] and reasons(store) == ["no_score"]
    verdicts = [
        {"text": f"step {index}", "reward": reward, "I-sample": 1, "I-all": 2} for index, reward in enumerate((1, 0))
    ]
    (good,), (bad,) = scored(prepare(verdicts, "binary"))
    assert (good[0], bad[0]) == (1, 0) and good[1] == bad[1]


def test_tools_reasoning_and_several_turns_are_trained_as_sft_trains_them(prepare):
    result = said("tool", "7")
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    thought = YES | {"reasoning_content": "hm"}
    sides = [CALL, result, thought, said("user", "sure?"), YES], [NO]
    keys = {"chat_template": stock_template("qwen3")}
    store = prepare([{"prompt": [ASK], "chosen": sides[0], "rejected": sides[1], "tools": tools}], **keys)
    [group] = scored(store, whole=True)
    samples = list(store.samples())
    assert "«<think>\nhm" in group[0][1] and "<tool_call>" in group[0][1] and len(samples) > 2
    for number, side in enumerate(sides):
        alone = prepare([{"messages": [ASK, *side], "tools": tools}], "sft", **keys).samples()
        of_answer = [sample for sample in samples if sample.part.answer == number]
        assert sorted(sample.labels().tolist() for sample in of_answer) == sorted(
            sample.labels().tolist() for sample in alone
        )
        assert sum(sample.part.closes for sample in of_answer) == 1


def long_pair(better="yes", worse="no"):
    history = [said("system", "S"), *chat("top", "ok", "old " * 30, "older", "recent", "fine", "Q")["messages"]]
    return {"prompt": history, "chosen": [said("assistant", better)], "rejected": [said("assistant", worse)]}


@pytest.mark.parametrize("layout", ["tree", "flat"])
def test_a_long_group_loses_the_same_history_for_all_answers(prepare, layout):
    """The short answer would fit after the whole history."""
    store = prepare([long_pair(worse="x" * 70)], max_length=160, pack_length=320, layout=layout)
    [[(_, better), (_, worse)]] = scored(store, whole=True)
    assert better.partition("«")[0] == worse.partition("«")[0] and "x" * 70 in worse
    assert "system\nS" in better and "top" in better and "recent" in better and "old" not in better


def test_a_group_that_cannot_fit_is_skipped_with_a_remedy_that_works(prepare):
    rows = [long_pair("a" * 60, "b" * 60), long_pair(worse="x" * 200), long_pair()]
    store = prepare(rows, max_length=140, max_lost=1)
    together, alone = (entry["detail"] for entry in store.rejects())
    assert reasons(store) == ["too_long"] * 2 and "Raise --pack-length" in together and "never cut" in alone
    assert len(scored(prepare(rows, max_length=140, pack_length=280, max_lost=1))) == 2


def test_ties_and_identical_answers_are_skipped_by_name(prepare):
    def ranked(*answers):
        return {"prompt": "Q", "completions": [{"response": text, "score": score} for text, score in answers]}

    rows = [
        ranked(("a", 1), ("b", 1)),
        {"prompt": "Q", "chosen": "a", "rejected": "a"},
        ranked(("a", 2), ("a", 1), ("b", 1), ("c", 1)),
        {"prompt": "R", "response": "alone", "score": 1},
        chat("S", "unrated"),
    ]
    store = prepare(rows, max_lost=1)
    assert reasons(store) == ["tie", "identical_answers", "identical_answers", "one_answer", "no_score"]
    assert scored(store) == [[(2, "a" + END), (1, "b" + END), (1, "c" + END)]]


@pytest.mark.parametrize("layout", ["tree", "flat"])
def test_no_group_is_parted_between_packs_or_sides(prepare, layout):
    store = prepare(rated_rows(60), max_length=128, layout=layout, eval_fraction=0.2)
    packs = [*store.packs(), *store.packs("eval")]
    lines = [{member.line for member in pack.members} for pack in packs]
    assert len(packs) > 10 and sum(map(len, lines)) == 60 == store.groups() + store.groups("eval")


def test_sft_says_how_many_rejected_answers_it_left_out(prepare):
    rows = [
        {"prompt": "Q", "chosen": "a", "rejected": "b"},
        {"prompt": "R", "responses": ["a", "b", "c"], "scores": [1, 3, 2]},
    ]
    store = prepare(rows, "sft")
    assert "Left out 3 rejected answers" in store_summary(store.manifest) and "--objective" in store_summary(
        store.manifest
    )
    assert store.manifest.format_version == 2 and store.objective == "sft" and store.counts["samples"] == 2


def test_scores_that_are_no_labels_are_refused_under_binary(prepare):
    with pytest.raises(RaysftError, match=r"does not say good or bad. Use --objective preference"):
        prepare([{"prompt": "Q", "response": "a", "score": 3}], "binary")


def test_mismatched_answers_are_fixed_by_the_seed_and_are_of_other_contexts(prepare):
    rows = [{"prompt": f"Q{index}", "completion": f"{index:02}", "label": index % 2 == 0} for index in range(40)]

    def mismatches(**keys):
        samples = sorted(prepare(rows, "binary", **keys).samples(), key=lambda sample: sample.line)
        answers = [sample.ids[sample.weights() > 0].tolist() for sample in samples]
        return [answers.index(sample.part.mismatch.tolist()) for sample in samples]

    first = mismatches(max_length=64)
    assert first == mismatches(max_length=256, layout="flat") != mismatches(max_length=64, seed=1)
    assert all(index != other for index, other in enumerate(first))
