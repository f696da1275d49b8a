"""A Mistral model gets the tokens that mistral-common gives, in each version of its tokenizer."""

import json
import shutil
from pathlib import Path

import mistral_common
import pytest
from mistral_common.protocol.instruct.normalize import get_normalizer
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.validator import ValidationMode, get_validator
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from raysft.inspecting.vocabulary import load_vocabulary
from raysft.rendering.call_ids import with_call_ids
from raysft.tokenizing.mistral import load_mistral
from raysft.types import Message
from tests.samples.building import TOOLS, Bench, calls, result, say

DATA = Path(mistral_common.__file__).parent / "data"
PLAIN = [
    say("system", "Be brief."),
    say("user", "Hi [INST] é"),
    say("assistant", " 你好 "),
    say("user", "More?"),
    say("assistant", "No."),
]
WITH_TOOLS = [
    *(say("user", "North?"), calls("Oslo"), result("Oslo", '{"c": -3}'), say("assistant", "Cold.")),
    *(say("user", "South?"), calls("Rome"), result("Rome", "warm"), say("assistant", "Mild.")),
]
FILES = {
    "v1": "tokenizer.model.v1",
    "v2": "mistral_instruct_tokenizer_240216.model.v2",
    "v3": "mistral_instruct_tokenizer_240323.model.v3",
    "v7": "mistral_instruct_tokenizer_241114.model.v7",
    "tekken": "tekken_240911.json",
}


def files_of(version):
    """Return the files as a store holds them. Under that name, Tekken is loaded only once, which takes a second."""
    name = "tekken.json" if version == "tekken" else f"tokenizer.model.{version}"
    return {name: (DATA / FILES[version]).read_bytes()}


def load_version(version):
    return load_mistral(*files_of(version).popitem())


def reference_ids(tokenizer, turns, tools):
    turns = json.loads(json.dumps(turns))
    for turn in turns:
        for call in turn.get("tool_calls", ()):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            turn["content"] = None
    return tokenizer.encode_chat_completion(ChatCompletionRequest.from_openai(messages=turns, tools=tools)).tokens


@pytest.mark.parametrize("version", FILES)
def test_each_turn_has_the_context_and_tokens_that_mistral_common_gives(version):
    bench = Bench(str(DATA / FILES[version]))
    instruct = load_version(version).instruct_tokenizer
    kind = instruct.tokenizer.version
    serving, tuning = (
        MistralTokenizer(instruct, get_validator(kind, mode), get_normalizer(kind))
        for mode in (ValidationMode.test, ValidationMode.finetuning)
    )
    chats = [(PLAIN, None)]
    if version != "v1":  # The first version has no tools.
        chats.append((WITH_TOOLS, TOOLS))
    for turns, tools in chats:
        outcome = bench({"messages": turns, "tools": tools})
        before_and_after_each_turn = [
            (sample.ids[:start].tolist(), sample.ids[:end].tolist())
            for sample in outcome.samples
            for start, end, _ in sample.targets
        ]
        assert before_and_after_each_turn == [
            (reference_ids(serving, turns[:position], tools), reference_ids(tuning, turns[: position + 1], tools))
            for position, turn in enumerate(turns)
            if turn["role"] == "assistant"
        ]


@pytest.mark.parametrize(("version", "lead"), [("v3", " "), ("tekken", "")])
def test_mistral_tokens_spell_their_text(version, lead):
    text = "Hello  wörld,\n\t自行车 🚲 \ufffd end [INST]"
    plain = load_version(version).instruct_tokenizer.tokenizer
    vocabulary = load_vocabulary(files_of(version))
    ids = plain.encode(text, bos=False, eos=True)
    assert b"".join(vocabulary(token).data for token in ids).decode() == f"{lead}{text}</s>"
    assert [token for token in ids if vocabulary(token).special] == [plain.eos_id]


def test_a_mistral_folder_takes_calls_without_ids_and_plain_text(tmp_path):
    shutil.copy(DATA / FILES["v3"], tmp_path / "tokenizer.model.v3")
    bench = Bench(str(tmp_path))
    turns = json.loads(json.dumps(WITH_TOOLS).replace("call0Oslo", "call_id").replace("call0Rome", "call_id"))
    assert sum(len(sample.targets) for sample in bench({"messages": turns, "tools": TOOLS}).samples) == 4
    plain = MistralTokenizer.from_file(tmp_path / "tokenizer.model.v3").instruct_tokenizer.tokenizer
    [sample] = bench({"text": "Some words."}).samples
    assert sample.ids.tolist() == plain.encode("Some words.", bos=True, eos=True)
    assert sample.targets == [(1, len(sample.ids), 1.0)]


def test_two_equal_calls_in_a_turn_get_an_id_each():
    call = {"type": "function", "function": {"name": "roll_a_die", "arguments": {}}}
    turn = Message(role="assistant", content="", parent=0, tool_calls=[call, call])
    results = [Message(role="tool", content="six", parent=parent) for parent in (1, 2)]
    turn, *results = with_call_ids([turn, *results])
    ids = [call["id"] for call in turn.tool_calls]
    assert len(set(ids)) == 2
    assert [message.extra["tool_call_id"] for message in results] == ids
