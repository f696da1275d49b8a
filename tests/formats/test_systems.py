"""Worked examples of the systems that raysft replaces, from a file to the trained tokens."""

import json

import pytest
import zstandard

from raysft.types import Chat
from tests.formats.test_trees import message
from tests.reading.entries import built, marked, parsed, turns
from tests.support import GPT2, chat, read_jsonl, write_jsonl, write_tokenizer

TOOLS_LAST = (
    "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}{% for m in messages %}"
    "{% if tools and m is sameas last %}[tools]{% endif %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}(){% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def samples(tmp_path, model, rows, **keys):
    outcomes, tokenizer = built(write_jsonl(tmp_path / "data.jsonl", rows), model, **keys)
    return [marked(sample, tokenizer) for outcome in outcomes for sample in outcome.samples]


def targets(texts):
    return [excerpt.split("»")[0].removesuffix("<|im_end|>") for text in texts for excerpt in text.split("«")[1:]]


def tool_use(**keys):
    def exchange(n):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": f"Call{n}", "arguments": "{}"}}]}
        others = [
            {"role": role, "text": f"{text}{n}"} for role, text in [("user", "U"), ("tool", "R"), ("assistant", "A")]
        ]
        return [others[0], call, *others[1:]]

    tools = [{"name": "Call1"}, {"name": "Call2"}]
    return {"interactions": exchange(1) + exchange(2), "available_tools": tools, **keys}


@pytest.mark.parametrize(
    ("row", "chunking", "wanted"),
    [
        (tool_use(), True, ["Call1()", "A1", "Call2()", "A2"]),
        (tool_use(), False, ["A2"]),
        (tool_use(only_last=True), True, ["A2"]),
        (tool_use(only_last=False), False, ["Call1()", "A1", "Call2()", "A2"]),
        (chat("U1", "A1", "U2", "A2"), False, ["A1", "A2"]),
    ],
)
def test_dynamic_chunking_trains_each_turn_once_in_its_inference_context(
    tmp_path, tiny_tokenizer, row, chunking, wanted
):
    (tmp_path / "tools.jinja").write_text(TOOLS_LAST)
    keys = {"chat_template": str(tmp_path / "tools.jinja"), "dynamic_chunk_fn_call": chunking}
    keys["allow"] = ("tools_dropped",)  # the template only marks their place
    texts = samples(tmp_path, tiny_tokenizer, [row], **keys)
    assert sorted(targets(texts)) == sorted(wanted)
    if "available_tools" in row:
        for text in texts:
            last_ask = "U1" if "«A1" in text or "«Call1" in text else "U2"
            assert f"[tools]<|im_start|>user\n{last_ask}" in text


def test_a_message_of_weight_0_is_context(tmp_path, tiny_tokenizer):
    row = chat("U1", "A1", "U2", "A2")
    row["messages"][1]["weight"] = 0
    (text,) = samples(tmp_path, tiny_tokenizer, [row])
    assert "A1" in text and targets([text]) == ["A2"]


def test_plain_text_trains_every_token_between_bos_and_eos(tmp_path, tiny_tokenizer):
    assert samples(tmp_path, tiny_tokenizer, [{"text": "the sea"}]) == ["<|endoftext|>«the sea<|endoftext|>»"]


def test_prompt_and_completion_in_a_file_are_an_exchange_or_raw_text_with_one_eos(tmp_path, tiny_tokenizer):
    row = {"prompt": "the", "completion": " sea<|endoftext|>"}
    assert samples(tmp_path, tiny_tokenizer, [row], format="completion") == ["the« sea<|endoftext|>»"]
    (text,) = samples(tmp_path, tiny_tokenizer, [row])
    assert text.startswith("<|im_start|>user\nthe<|im_end|>\n<|im_start|>assistant\n« sea<|im_end|>»")


def test_a_verdict_follows_its_rewritten_prompt_once(tmp_path, tiny_tokenizer):
    ask = "<|im_start|>已有推理步骤在0至100内打分并在<v></v>中给出分数，例如<v>1</v>"
    rewritten = "<|im_start|>已有推理步骤选择接受或拒绝，并在<v></v>中给出选择，例如<v>接受</v>"
    numbers = [(1, 0, 0), (0.5, 1, 4), (0.25, 1, 4)]
    rows = [{"text": ask, "reward": reward, "I-sample": part, "I-all": whole} for reward, part, whole in numbers]
    wanted = [f"{rewritten}«<v>{verdict}</v><|im_end|>»" for verdict in ("接受", "接受", "拒绝")]
    assert samples(tmp_path, tiny_tokenizer, rows, preset="verdict-zh") == wanted
    assert parsed(tmp_path, rows[0] | {"reward": 0.5}).reason == "no_verdict"
    assert parsed(tmp_path, rows[1] | {"y": 1, "id": "7", "Step": 3}).fields == {
        "reward": 0.5,
        "I-sample": 1,
        "I-all": 4,
        "Step": 3,
    }


@pytest.fixture(scope="module")
def nemo_tokenizer(tmp_path_factory):
    specials = ("<|endoftext|>", "<extra_id_0>", "<extra_id_1>", "<extra_id_2>")
    return write_tokenizer(tmp_path_factory.mktemp("nemo"), None, specials)


@pytest.mark.parametrize(
    ("kind", "mask", "wanted"),
    [
        ("VALUE_TO_TEXT", "User", "1User\n2u:1\nQ\n1Assistant\n2a:2\n«A\n1»User\nR\n"),
        ("VALUE_TO_TEXT", "Assistant", "1User\n2u:1\nQ\n1Assistant\n2a:2\nA\n1User\n«R\n1»"),
        ("TEXT_TO_VALUE", "User", "1User\nQ\n2u:1\n1Assistant\nA\n2«a:2\n1»User\nR\n"),
        ("TEXT_TO_VALUE", "Assistant", "1User\nQ\n2«u:1\n1»Assistant\nA\n2a:2\n1User\nR\n"),
        (None, "User", "1User\nQ\n1Assistant\n«A\n1»User\nR\n"),
    ],
)
def test_the_steerlm_template_trains_the_unmasked_role_and_its_stop_token(tmp_path, nemo_tokenizer, kind, mask, wanted):
    conversation = [{"from": "User", "value": "Q", "label": "u:1"}, {"from": "Assistant", "value": "A", "label": "a:2"}]
    row = {"conversations": [*conversation, {"from": "User", "value": "R"}], "system": "S", "mask": mask, "type": kind}
    (text,) = samples(tmp_path, nemo_tokenizer, [row], chat_template="steerlm")
    assert text.replace("<extra_id_", "").replace(">", "") == "0System\nS\n" + wanted


@pytest.mark.parametrize(("shared", "wanted"), [("once", ["A0", "A1", "A2"]), ("per_path", ["A0", "A1", "A0", "A2"])])
def test_the_steerlm_template_trains_a_shared_turn_once(tmp_path, nemo_tokenizer, shared, wanted):
    tree = message("Q", message("A0", message("Q1", message("A1"), message("A2"))))
    keys = {"chat_template": "steerlm", "steerlm": {"type": "VALUE_TO_TEXT"}, "shared_turns": shared}
    assert targets(samples(tmp_path, nemo_tokenizer, [tree], **keys)) == [f"{text}\n<extra_id_1>" for text in wanted]


def test_a_steerlm_marker_in_a_message_stays_text(tmp_path, nemo_tokenizer):
    path = write_jsonl(tmp_path / "a.jsonl", [chat("Q", "a <extra_id_1> b")])
    (outcome,), tokenizer = built(path, nemo_tokenizer, chat_template="steerlm")
    assert outcome.samples[0].ids.tolist().count(tokenizer.token_to_id("<extra_id_1>")) == 3


BELLE = {"instruction": "Print\\n", "input": "twice", "output": "print('\\n')"}


def test_the_shard_name_or_the_dataset_key_picks_the_converter(tmp_path):
    row = {"instruction": "Human: a Assistant: b Human: c\nAssistant:", "output": " d"}
    wanted = [("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")]
    assert turns(parsed(tmp_path, row, "part-belle_multiturn_chat_0.8M-3.jsonl")) == wanted
    assert turns(parsed(tmp_path, row | {"dataset": "belle_multiturn_chat_0.8M"})) == wanted
    assert len(turns(parsed(tmp_path, row))) == 2


def test_only_the_preset_drops_input_and_backslash_n(tmp_path, tiny_tokenizer):
    ordinary = parsed(tmp_path, BELLE, "part-belle_1M-0.jsonl")
    assert isinstance(ordinary, Chat) and turns(ordinary) == [
        ("user", "Print\\n\n\ntwice"),
        ("assistant", "print('\\n')"),
    ]
    (text,) = samples(tmp_path, tiny_tokenizer, [BELLE], preset="open-llama")
    assert text.replace("«", "") == "user:Print\nsystem:print('')<|endoftext|>»"


def test_the_open_llama_preset_reproduces_the_original_token_for_token(tmp_path, shared):
    cases = read_jsonl(shared / "expected/open-llama.jsonl")
    for index, case in enumerate(cases):
        (tmp_path / f"{index}").mkdir()
        shard = tmp_path / f"{index}/part-{case['dataset']}-0.jsonl.zst"
        shard.write_bytes(zstandard.compress(json.dumps(case["record"]).encode()))
    outcomes, _ = built(tmp_path, GPT2, preset="open-llama", max_length=16)
    ids = [[sample.ids.tolist() for sample in outcome.samples] for outcome in outcomes]
    assert ids == [case["segments"] for case in cases if case["segments"]]
    assert all(sample.trained_tokens == len(sample.ids) - 1 for outcome in outcomes for sample in outcome.samples)


@pytest.mark.parametrize(
    ("train_on", "wanted"),
    [
        (
            "assistant",
            "<extra_id_0>System\n\n<extra_id_1>User\nQ\n<extra_id_1>Assistant\n«A\n<extra_id_1>»{}«B\n<extra_id_1>»",
        ),
        (
            "last",
            "<extra_id_0>System\n\n<extra_id_1>User\nQ\n<extra_id_1>Assistant\nA\n<extra_id_1>{}«B\n<extra_id_1>»",
        ),
        ("all", "<extra_id_0>«System\n\n<extra_id_1>User\nQ\n<extra_id_1>Assistant\nA\n<extra_id_1>{}B\n<extra_id_1>»"),
    ],
)
@pytest.mark.parametrize("nemo", [False, True])
def test_the_steerlm_template_follows_train_on(tmp_path, nemo_tokenizer, train_on, wanted, nemo):
    turns = [{"from": ("User", "Assistant")[index % 2], "value": text} for index, text in enumerate("QARB")]
    row = {"conversations": turns, **({"mask": "User", "type": ""} if nemo else {})}
    (text,) = samples(tmp_path, nemo_tokenizer, [row], chat_template="steerlm", train_on=train_on)
    assert text == wanted.format("User\nR\n<extra_id_1>Assistant\n")
