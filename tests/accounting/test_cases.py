"""Small model-written inputs that must give the right samples or a refusal. `cases/expected.json` has a row each.

`trained` texts lie within a trained stretch, and `context` texts are in a sample and are not trained. Each of `pairs`
is a better and a worse answer of one group. Each of `needs` is an answer, and a text that every sample which trains it
must hold. A refusal must have a word of `or_names`.
"""

import json
import re
from pathlib import Path

import pytest

from raysft.errors import RaysftError
from tests.accounting.decoded import decoded
from tests.support import SMOLLM, stock_template

CASES = Path(__file__).with_name("cases")
REFUSED = {
    *("take_two_point_zero.jsonl", "winner_labelling_tool.json", "rated_steps.jsonl", "question_twice.jsonl"),
    *("span_failed.jsonl", "span_lost_attributes.jsonl", "answer_beside_unanswered_chat.jsonl"),
    *("grounding_placeholders.jsonl", "img_tag_inline.jsonl", "image_marker_in_answer.jsonl"),
    *("image_folder_ground_truth.jsonl", "rows_parent_message_id.json", "ids_restart_in_each_file"),
    *("two_kinds_of_score.jsonl", "lower_score_is_better.jsonl", "label_is_a_class.jsonl", "negative_reward.jsonl"),
}


@pytest.mark.parametrize("case", json.loads((CASES / "expected.json").read_text()), ids=lambda case: case["file"])
def test_a_case_trains_the_right_text_or_is_refused(prepared, capsys, case):
    options = {
        "model": SMOLLM,
        "max_length": 2048,
        "objective": case.get("objective", "sft"),
        **case.get("options", {}),
    }
    if "template" in case:
        options["chat_template"] = stock_template(case["template"].removesuffix(".jinja"))
    options["decontaminate"] = [str(CASES / path) for path in options.get("decontaminate", [])]
    source = {"path": str(CASES / case["file"]), **case.get("source", {})}
    if case["file"] in REFUSED:
        with pytest.raises(RaysftError, match="|".join(map(re.escape, case["or_names"]))) as refusal:
            prepared(source, **options)
        assert not any(advice in str(refusal.value) for advice in case.get("never_advises", []))
        return
    store = prepared(source, **options)
    held_out = decoded(store, "eval")
    assert held_out or not case.get("held_out")
    samples = decoded(store) + held_out * case.get("held_out", False)
    output = capsys.readouterr().err + Path("store/rejects.jsonl").read_text()

    def training(text):
        return [sample for sample, _, trained in samples if any(text in target for target in trained)]

    def scores(text):
        return [sample.score for sample in training(text)]

    def holding(text):
        return {index for index, (_, whole, _) in enumerate(samples) if text in whole}

    assert all(map(training, case["trained"]))
    assert all(map(holding, case.get("context", [])))
    assert not any(map(training, [*case.get("context", []), *case.get("never_trained", [])]))
    assert not any(map(holding, case.get("absent", [])))
    assert not any(holding(text) & holding(other) for text, other in case.get("never_together", []))
    assert not any(advice in output for advice in case.get("never_advises", []))
    for answer, context in case.get("needs", []):
        assert all(context in whole for _, whole, trained in samples if any(answer in target for target in trained))
    for better, worse in case.get("pairs", []):
        [of_better] = training(better)
        [of_worse] = training(worse)
        assert (of_better.line, of_better.group) == (of_worse.line, of_worse.group) and of_better.score > of_worse.score
    assert all(scores(text) == [score] for score, key in enumerate(["bad", "good"]) for text in case.get(key, []))


def test_every_case_has_its_row():
    listed = {case["file"] for case in json.loads((CASES / "expected.json").read_text())}
    assert {file.name for file in CASES.iterdir()} == {"expected.json", "benchmarks", "red.png", "blue.png", *listed}
