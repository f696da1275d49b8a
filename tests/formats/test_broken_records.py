"""Whatever is done to a record, it is kept, skipped or rejected, and what is kept reaches a well-formed pack."""

import random
from dataclasses import replace
from itertools import product

import orjson
import pytest

from raysft.errors import Reject
from raysft.formats.entries import parse_split
from raysft.formats.load_recipe import load_recipe
from raysft.formats.seen import Seen
from raysft.packing.packs import pack_samples
from raysft.reading.decode import from_json, to_json
from raysft.reading.splits import make_split
from raysft.samples.scored.group_counts import answers_of, pairs_of
from raysft.samples.scored.groups import make_builder
from raysft.types import Chat, Document
from tests.formats.runs import builder_for
from tests.formats.seeds import OF_TEXT, SEEDS, excerpts_of

JUNK = [
    None,
    True,
    0,
    -1,
    1e308,
    2**63,
    "",
    " ",
    "x",
    "[",
    "[1]",
    '{"',
    "{}",
    "nan",
    "assistant",
    "function_call",
    "tool",
]
JUNK += [[], [None], [[]], ["x"], [{}], [1], {}, {"x": []}, {"type": {}}, {"name": ["x"]}, "belle_multiturn_chat_0.8M"]
JUNK += [
    10**30,
    0.5,
    "<|im_end|>",
    "<think>",
    "<tool_call>{</tool_call>",
    orjson.loads('{"a":' * 300 + "1" + "}" * 300),
]


def broken(seed, draw):
    top = [from_json(to_json(seed))]
    for _ in range(draw.randint(1, 3)):
        slots = []
        pending = [top]
        while pending:
            holder = pending.pop()
            for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
                slots.append((holder, key))
                pending += [holder[key]] if isinstance(holder[key], dict | list) else []
        holder, key = draw.choice(slots)
        if holder is not top and draw.random() < 0.25:
            del holder[key]
        elif draw.random() < 0.15:
            holder[key] = to_json(holder[key]).decode()
        else:
            holder[key] = from_json(to_json(draw.choice(JUNK)))
    return top[0]


def check(record):
    if isinstance(record, Reject):
        assert record.reason.isidentifier() and record.reason != "internal_error" and record.detail.encode(), record
    elif isinstance(record, Chat):
        assert [message.parent for message in record.messages].count(-1) == 1
        for index, message in enumerate(record.messages):
            assert message.parent < index and message.role in ("system", "user", "assistant", "tool")
            assert (
                isinstance(message.content, str)
                and isinstance(message.reasoning, str | None)
                and (message.weight or 0) >= 0
            )
            assert message.weight == 0 or all(
                type(call["function"]["arguments"]) is dict for call in message.tool_calls or ()
            )
    elif isinstance(record, Document):
        assert record.passages and all(
            isinstance(span.text, str) for passage in record.passages for span in passage.spans
        )
    else:
        assert all(type(token) is int for token in record.prompt + record.completion)


OPTIONS = [
    {},
    {"chat_template": "steerlm"},
    {"preset": "open-llama", "openassistant": {"languages": ["en"], "max_rank": 0}},
]


@pytest.mark.parametrize("name", OF_TEXT)
def test_a_broken_record_is_kept_skipped_or_rejected_and_the_sound_ones_reach_their_packs(tiny_tokenizer, name):
    draw = random.Random(name)
    count = 60
    for options, named in product(OPTIONS, (False, True)):
        plain = not options
        recipe = load_recipe(sources=["a"], format=name if named else None, **options)
        rows = [SEEDS[name] if line % 10 == 0 else broken(SEEDS[name], draw) for line in range(count)]
        excerpts = [excerpt for line, row in enumerate(rows) for excerpt in excerpts_of(name, row, line, recipe)]
        entries = list(parse_split(make_split(0, excerpts, 0), recipe.sources[0], recipe, seen=Seen()))
        lines = [entry.line for entry in entries]
        if name == "input-ids":  # a mask that is broken may mark several sequences
            lines = list(dict.fromkeys(lines))
        assert lines == [excerpt.first_line for excerpt in excerpts]
        for entry in entries:
            check(entry.record)
        parsed = [entry for entry in entries if not isinstance(entry.record, Reject)]
        assert len(parsed) < len(entries)
        builder = builder_for(tiny_tokenizer, options.get("chat_template", "qwen3"), max_length=2048)
        samples = []
        for entry, outcome in zip(parsed, builder.build([entry.record for entry in parsed]), strict=True):
            assert bool(outcome.samples) == (outcome.refusal is None)
            if outcome.refusal:
                check(outcome.refusal)
            samples += [replace(sample, line=entry.line) for sample in outcome.samples]
        packs = pack_samples(samples, 2048, "tree" if named else "flat", True, False) if samples else []
        packed = [sample for pack in packs for sample in pack.samples()]
        assert sorted(map(contents, packed)) == sorted(map(contents, samples))
        assert all(sample.trained_tokens and sample.targets[-1][1] <= len(sample.ids) <= 2048 for sample in packed)
        assert not plain or {sample.line for sample in packed} >= set(range(0, count, 10))


@pytest.mark.parametrize("objective", ["preference", "binary"])
def test_a_broken_record_with_scores_gives_whole_groups_or_a_reason(tiny_tokenizer, objective):
    draw = random.Random(objective)
    groups = []
    count = 30
    recipe = load_recipe(sources=["a"], model=tiny_tokenizer, objective=objective)
    builder = make_builder(builder_for(tiny_tokenizer, "qwen3").model, recipe)
    for name in OF_TEXT:
        seeds = [SEEDS[name] | rating for rating in ({"label": True}, {"score": 0}, {"rejected_response": "no"})]
        rows = [broken(draw.choice(seeds), draw) for _ in range(count)]
        excerpts = [excerpt for line, row in enumerate(rows) for excerpt in excerpts_of(name, row, line, recipe)]
        records = [entry.record for entry in parse_split(make_split(0, excerpts, 0), recipe.sources[0], recipe)]
        for record in records:
            check(record)
        for outcome in builder.build([record for record in records if not isinstance(record, Reject)]):
            assert bool(outcome.samples) == (outcome.refusal is None)
            if outcome.refusal:
                check(outcome.refusal)
            assert all(sample.part and sample.trained_tokens for sample in outcome.samples)
            groups += answers_of(outcome.samples)
    assert len(groups) > count and all(
        pairs_of(group) if objective == "preference" else len(group) == 1 for group in groups
    )


def contents(sample):
    return sample.line, sample.ids.tolist(), sample.targets


def test_a_prompt_whose_response_has_no_output_is_skipped():
    row = {"prompt": [{"role": "user", "content": "Q"}], "response": {"object": "response", "output": []}}
    recipe = load_recipe(sources=["a"])
    split = make_split(0, excerpts_of("prompt-completion", row, 1, recipe), 0)
    [entry] = parse_split(split, recipe.sources[0], recipe)
    assert entry.record.reason == "no_reply"
