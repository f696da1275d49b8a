"""The text questions of a record with an image."""

from tests.images.conftest import prepare, qwen  # noqa: F401
from tests.support import chat, write_jsonl


def test_an_evaluation_question_in_any_turn_of_an_image_s_record_is_not_trained(prepare, tmp_path):  # noqa: F811
    question = "How high is the tide at noon?"
    follow_up = "Say more about its colours."
    held_out = [chat(question, "High."), chat("<image>What is it?", "A dot.", follow_up, "Red.", image="0.png")]
    rows = [
        chat("<image>What is it?", "A dot.", question, "High.", image="1.png"),
        chat(question, "High.", "<image>What is it?", "A dot.", image="2.png"),
        chat("<image>What is it?", "A dot.", follow_up, "Blue.", image="3.png"),
    ]
    store = prepare(rows, eval=[write_jsonl(tmp_path / "held.jsonl", held_out)])
    assert {refusal["line"]: refusal["reason"] for refusal in store.rejects()} == {1: "eval_prompt", 2: "eval_prompt"}
