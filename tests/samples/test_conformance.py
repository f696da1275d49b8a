"""Every stock template passes the checks of `conformance`, and so do templates that write an unasked prompt."""

import pytest

from tests.samples import conformance
from tests.samples.building import TOOLS, say


@pytest.mark.parametrize("name", conformance.names())
def test_a_stock_template_trains_each_message_and_its_stop_token(name):
    verdict = conformance.check(name)
    assert not verdict.refused
    for kind in ("plain", "multi-turn", "multi-byte", "whitespace-edged"):
        assert verdict.remarks[kind] <= {"prompt_not_prefix"}, kind


# Between them: history kept, rewritten and moved; stop tokens that are borrowed; calls dropped, and made successive.
@pytest.mark.parametrize("name", ["smollm2", "qwen3", "mistral_v3", "glm4moe", "llama3_1", "deepseekv3_v4"])
def test_long_and_windowed_chats_conform(name):
    assert conformance.check_long(name) >= 18


PROMPT = "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>"
UP_TO_THE_PROMPT = (
    "{% set seen = namespace(ids=[]) %}{% for one in [{'role': 'system', 'content': tools | tojson}] + messages %}"
    "{% if one.role == 'assistant' %}" + PROMPT + "{% if one.tool_calls %}<|START_ACTION|>"
    "{{ one.tool_calls | map(attribute='function') | list | tojson }}<|END_ACTION|>"
    "{% else %}<|START_RESPONSE|>{{ one.content }}<|END_RESPONSE|>{% endif %}<|END_OF_TURN_TOKEN|>"
    "{% elif one.role != 'tool' or one.tool_call_id not in seen.ids %}"
    "{% set seen.ids = seen.ids + [one.tool_call_id] * (one.role == 'tool') %}"
    "<|START_OF_TURN_TOKEN|><|{{ one.role | upper }}_TOKEN|>{{ one.content }}<|END_OF_TURN_TOKEN|>{% endif %}"
    "{% endfor %}"
)


@pytest.mark.parametrize(
    "prompt",
    [
        PROMPT,
        PROMPT + "<|START_RESPONSE|>",
        PROMPT + "<|START_THINKING|><|END_THINKING|>\n\n",
        "{% if tools or add_generation_prompt %}" + PROMPT + "{% endif %}",
        PROMPT + "{% if tools %}<|START_THINKING|><|END_THINKING|>{% endif %}",
    ],
)
def test_a_generation_prompt_that_nobody_asked_for_is_served_and_not_trained(prompt):
    verdict = conformance.check("unasked", UP_TO_THE_PROMPT + prompt)
    assert set().union(*verdict.remarks.values()) <= {"prompt_not_prefix", "reasoning_dropped"}
    assert verdict.remarks.keys() == conformance.CHATS.keys()
    whole = conformance.bench_of(UP_TO_THE_PROMPT + prompt, train_on="all")
    [text] = whole.targets({"messages": conformance.CHATS["tool"], "tools": TOOLS})
    assert text.endswith("It is mild.<|END_RESPONSE|><|END_OF_TURN_TOKEN|>")


def test_long_chats_conform_under_a_template_that_always_writes_its_prompt():
    assert conformance.check_long("unasked", UP_TO_THE_PROMPT + PROMPT + "<|START_RESPONSE|>") > 30


def test_results_with_no_ids_are_all_written_by_a_template_that_skips_ids_which_it_has_seen():
    called = say("assistant", "", tool_calls=[{"name": "get_weather", "arguments": {}}])
    messages = [say("user", "Q"), called, say("tool", "FIRST"), called, say("tool", "SECOND"), say("assistant", "A")]
    bench = conformance.bench_of(UP_TO_THE_PROMPT + PROMPT)
    context, _ = bench.turns(bench({"messages": messages, "tools": TOOLS}))[-1]
    assert "FIRST" in context and "SECOND" in context
