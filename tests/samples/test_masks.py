import datetime
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raysft.errors import RaysftError
from raysft.rendering.jinja.sandbox import Jinja
from tests.samples.building import TOOLS, UNSHOWN, Bench, calls, node, plain, result, say, template_file
from tests.support import CHATML, chat, stock_template, write_tokenizer

TREE = node(
    "prompter",
    "q",
    node(
        "assistant", "a", node("prompter", "r", node("assistant", "b"), node("assistant", "c")), node("prompter", "s")
    ),
    node("assistant", "d"),
)


def stock(model, name, **keys):
    return Bench(model, chat_template=stock_template(name), **keys)


def test_a_target_is_the_answer_and_its_stop_token_but_not_the_separator(tiny_tokenizer):
    bench = Bench(tiny_tokenizer)
    outcome = bench(chat("hi", "hello", "more", "yes"))
    opening = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    second = f"{opening}hello<|im_end|>\n<|im_start|>user\nmore<|im_end|>\n<|im_start|>assistant\n"
    assert bench.turns(outcome) == [(opening, "hello<|im_end|>"), (second, "yes<|im_end|>")]
    assert [bench.text(sample.ids) for sample in outcome.samples] == [second + "yes<|im_end|>\n"]


@pytest.mark.parametrize(
    ("keys", "trained"),
    [({}, "abcd"), ({"shared_turns": "per_path"}, "aaabcd"), ({"train_on": "last"}, "abcd")],
)
def test_a_shared_turn_is_trained_once_or_once_for_each_leaf(tiny_tokenizer, keys, trained):
    assert sorted(Bench(tiny_tokenizer, **keys).targets(TREE)) == [f"{text}<|im_end|>" for text in trained]


def test_a_prompt_with_no_reply_costs_no_sample(tiny_tokenizer):
    replies = [node("prompter", "unanswered"), node("prompter", "r", node("assistant", "b"))]
    outcome = Bench(tiny_tokenizer)(node("prompter", "q", node("assistant", "a", *replies)))
    assert [len(sample.targets) for sample in outcome.samples] == [2]


def test_train_on_last_trains_one_turn(tiny_tokenizer):
    assert Bench(tiny_tokenizer, train_on="last").targets(chat("q", "a", "r", "b", "unanswered")) == ["b<|im_end|>"]


@pytest.mark.parametrize("template", ["smollm2", "qwen3"])
def test_train_on_all_trains_each_message_of_a_tree_once(tiny_tokenizer, template):
    tree = node(
        "prompter",
        "Q1",
        node("assistant", "A1", node("prompter", "Q2", node("assistant", "A2"), node("assistant", "A3"))),
    )
    trained = "".join(stock(tiny_tokenizer, template, train_on="all").targets(tree))
    assert [trained.count(text) for text in ("Q1", "A1", "Q2", "A2", "A3")] == [1] * 5


def test_message_weights_become_target_weights(tiny_tokenizer):
    row = chat("q", "a", "r", "b", "s", "c")
    row["messages"][1]["weight"] = 0
    row["messages"][3]["weight"] = 0.25
    bench = Bench(tiny_tokenizer)
    assert bench.targets(row) == ["b<|im_end|>", "c<|im_end|>"]
    assert [weight for _, _, weight in bench(row).samples[0].targets] == [0.25, 1.0]


def test_a_template_that_rewrites_history_gives_each_turn_its_inference_context(tiny_tokenizer):
    bench = stock(tiny_tokenizer, "qwen3")
    turns = [say("user", "q"), say("assistant", "a", reasoning_content="one")]
    turns += [say("user", "r"), say("assistant", "b", reasoning_content="two")]
    first, second = bench.turns(bench({"messages": turns}))
    assert first[1] == "<think>\none\n</think>\n\na<|im_end|>"
    assert second[1] == "<think>\ntwo\n</think>\n\nb<|im_end|>"
    assert "one" not in second[0]


def test_a_turn_after_another_assistant_turn_never_trains_that_one_again(tiny_tokenizer):
    bench = stock(tiny_tokenizer, "qwen3")
    outcome = bench({"messages": [say("user", "q"), say("assistant", "first"), say("assistant", "second")]})
    empty = "<think>\n\n</think>\n\n"
    assert [target for _, target in bench.turns(outcome)] == ["first<|im_end|>", "second<|im_end|>"]
    assert bench.turns(outcome)[1][0].endswith(f"{empty}first<|im_end|>\n<|im_start|>assistant\n{empty}")


def test_template_variables_reach_the_generation_prompt(tiny_tokenizer):
    row = chat("q", "<think>\nhm\n</think>\n\na")
    assert stock(tiny_tokenizer, "qwen3").targets(row) == ["<think>\nhm\n</think>\n\na<|im_end|>"]
    bench = stock(tiny_tokenizer, "qwen3", template_variables={"enable_thinking": False})
    assert bench.targets(row)[0].lstrip() == "hm\n</think>\n\na<|im_end|>"


def test_a_prompt_that_is_no_prefix_trains_from_where_they_part_and_says_so(tiny_tokenizer):
    bench = stock(tiny_tokenizer, "deepseek_r1_distill")
    outcome = bench(chat("q", "an answer"))
    assert [target for _, target in bench.turns(outcome)] == ["an answer<｜end▁of▁sentence｜>"]
    assert outcome.notes == ["prompt_not_prefix"]


@pytest.mark.parametrize("turn", [{"content": "<think>why</think>a"}, {"content": "a", "reasoning_content": "why"}])
def test_reasoning_that_the_template_strips_is_reported(tiny_tokenizer, turn):
    row = {"messages": [say("user", "q"), {"role": "assistant", **turn}]}
    assert "reasoning_dropped" in stock(tiny_tokenizer, "deepseek_r1_distill")(row).notes


def test_inline_reasoning_is_trained_under_a_template_that_has_none(tiny_tokenizer):
    row = {"messages": [say("user", "q"), say("assistant", "a", reasoning_content="why")]}
    assert Bench(tiny_tokenizer, reasoning="inline").targets(row) == ["<think>\nwhy\n</think>\n\na<|im_end|>"]


@pytest.mark.parametrize(("template", "content"), [("smollm2", ""), ("deepseek_r1_distill", "I will use get_weather.")])
def test_a_turn_whose_call_the_template_drops_is_not_trained(tiny_tokenizer, template, content):
    row = {"messages": [say("user", "q"), calls("Oslo", content=content)], "tools": TOOLS}
    outcome = stock(tiny_tokenizer, template, allow=UNSHOWN)(row)
    assert (outcome.samples, outcome.refusal.reason) == ([], "tool_call_dropped")
    assert "--chat-template" in outcome.refusal.detail


def test_text_that_the_template_drops_beside_a_call_is_reported(tiny_tokenizer):
    row = {"messages": [say("user", "q"), calls("Oslo", content="Let me look.")], "tools": TOOLS}
    assert stock(tiny_tokenizer, "llama3_1")(row).notes == ["content_dropped"]


def test_arguments_given_as_a_string_are_encoded_once_in_their_order(tiny_tokenizer):
    turn = calls("Oslo")
    turn["tool_calls"][0]["function"]["arguments"] = '{"z": 1, "city": "é"}'
    for template in ("qwen2_5", "deepseekv3"):
        [target] = stock(tiny_tokenizer, template, allow=UNSHOWN).targets(
            {"messages": [say("user", "q"), turn], "tools": TOOLS}
        )
        assert '{"z": 1, "city": "é"}' in target


def test_the_stop_token_is_trained_and_kept_when_eos_and_pad_are_another(tiny_tokenizer):
    builder = Bench(tiny_tokenizer).builder
    stop = builder.tokenizer.token_id("<|im_end|>")
    eos = builder.tokenizer.eos_id
    assert builder.tokenizer.pad_id == eos != stop
    assert builder.stop_ids() == [stop, eos]


def test_eos_is_trained_when_it_is_also_the_pad_token(tiny_tokenizer):
    bench = Bench(tiny_tokenizer, chat_template="plain")
    assert bench.builder.tokenizer.pad_id in bench(chat("q", "a")).samples[0].labels()


def test_there_is_one_bos_when_the_template_and_the_tokenizer_both_write_it(tmp_path):
    from tokenizers import Tokenizer, processors

    model = write_tokenizer(tmp_path, "{{ bos_token }}" + CHATML)
    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
    tokenizer.post_processor = processors.TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    tokenizer.save(f"{model}/tokenizer.json")
    bench = Bench(model)
    assert bench.builder.tokenizer.adds_bos
    assert bench(chat("q", "a")).samples[0].ids.tolist().count(0) == 1


def test_generation_marks_narrow_the_target(tiny_tokenizer, tmp_path):
    source = CHATML.replace(
        "{{ m.content }}<|im_end|>",
        "{% if m.role == 'assistant' %}Bot says: {% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}",
    ).replace("\n{% endfor", "{{ '\\n' }}{% endfor")
    bench = Bench(tiny_tokenizer, chat_template=template_file(tmp_path, source))
    assert bench.targets(chat("q", "Z", "r", "Y")) == ["Z<|im_end|>", "Y<|im_end|>"]


def test_a_record_with_tools_takes_the_tool_use_template(tmp_path):
    model = write_tokenizer(tmp_path)
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("TOOLS {{ tools | tojson }}" + CHATML)
    bench = Bench(model)
    contexts = [bench.turns(bench(row))[0][0] for row in (chat("q", "a", tools=TOOLS), chat("q", "a"))]
    assert [context.startswith("TOOLS") for context in contexts] == [True, False]


def test_a_template_that_raises_rejects_the_record_with_its_message(tiny_tokenizer):
    refusal = stock(tiny_tokenizer, "gemma")({"messages": [say("system", "s"), *chat("q", "a")["messages"]]}).refusal
    assert refusal.reason == "template_error"
    assert "System role not supported" in refusal.detail


def test_an_answer_that_the_template_alters_is_rejected_not_guessed(tiny_tokenizer, tmp_path):
    source = CHATML.replace("m.content", "m.content | replace('cat', 'dog')")
    bench = Bench(tiny_tokenizer, chat_template=template_file(tmp_path, source))
    assert bench(chat("q", "a cat")).refusal.reason == "unverified_mask"


@pytest.mark.parametrize(
    "attack",
    [
        *("messages.__class__.__base__", "messages.append(1)", "messages[0].pop('role')", "''.__class__.__mro__"),
        *("'{0.__class__.__mro__}'.format(messages)", "namespace()._Namespace__attrs.x", "''.strip.__self__.x"),
    ],
)
def test_templates_run_sandboxed(tiny_tokenizer, tmp_path, attack):
    bench = Bench(tiny_tokenizer, chat_template=template_file(tmp_path, "{{ " + attack + " }}" + CHATML))
    with pytest.raises(RaysftError, match="SecurityError"):
        bench(chat("q", "a"))


def test_the_date_in_a_template_is_the_recipe_s(tiny_tokenizer):
    bench = stock(tiny_tokenizer, "llama3_2", date=datetime.date(2001, 2, 3))
    assert "03 Feb 2001" in bench.turns(bench(chat("q", "a")))[0][0]


def test_built_in_templates_warn_of_markers_that_add_tokens_then_adds(tmp_path):
    model = write_tokenizer(tmp_path, template=None, specials=("<eos>",))
    [warning] = Bench(model, chat_template="chatml").builder.warnings()
    assert "<|im_start|> <|im_end|>" in warning
    bench = Bench(model, chat_template="chatml", add_tokens=["<|im_start|>", "<|im_end|>"])
    assert bench.builder.warnings() == []
    sample = bench(chat("q", "a")).samples[0]
    assert (sample.ids[0], sample.ids[sample.targets[0][1] - 1]) == bench.builder.model.added_ids


def test_a_long_chat_is_rendered_a_fixed_number_of_times(tiny_tokenizer, monkeypatch):
    bench = Bench(tiny_tokenizer, max_length=1_000_000)
    counts = []
    render = Jinja.render

    def counting_render(*arguments, **keywords):
        counts.append(1)
        return render(*arguments, **keywords)

    monkeypatch.setattr(Jinja, "render", counting_render)
    bench(chat(*"qa" * 1500))
    assert len(counts) < 300  # each case is checked once for the template
    counts.clear()
    assert len(bench(chat(*"qa" * 2000)).samples[0].targets) == 2000
    assert len(counts) <= 3


PIECES = ["a", "the", " ", "\n", "é中", "<", "<think>", "</think>", "<|im_end|>", "<|im_start|>assistant\n", "[/INST]"]
TEXTS = st.lists(st.sampled_from([*PIECES, "<tool_response>", "/nothink", "assistant"]), max_size=3).map("".join)
ANSWERS = st.one_of(
    st.builds(say, st.just("assistant"), TEXTS, weight=st.sampled_from([1, 1, 0, 0.5])),
    st.builds(say, st.just("assistant"), TEXTS, reasoning_content=TEXTS),
)
EXCHANGES = st.tuples(
    st.builds(say, st.just("user"), TEXTS),
    st.lists(
        st.tuples(st.builds(calls, st.just("Oslo"), content=TEXTS), st.builds(result, st.just("Oslo"), TEXTS)),
        max_size=2,
    ),
    st.lists(ANSWERS, min_size=1, max_size=2),
).map(lambda parts: [parts[0], *(turn for pair in parts[1] for turn in pair), *parts[2]])


@pytest.mark.parametrize(
    "name", ["smollm2", "qwen2_5", "qwen3", "glm4moe", "nemotron_3_nano", "deepseekv3", "mistral_v3"]
)
def test_the_fast_path_equals_the_definition_on_awkward_chats(tiny_tokenizer, name):
    allowed = [*UNSHOWN, "rendered_prompt", "no_result", "unclosed_reasoning"]
    bench = stock(tiny_tokenizer, name, max_length=100_000, allow=allowed)

    @given(st.lists(EXCHANGES, min_size=1, max_size=4), st.booleans())
    def check(exchanges, tools):
        row = json.loads(json.dumps({"messages": sum(exchanges, []), "tools": TOOLS if tools else None}))  # noqa: RUF017
        assert plain(bench(row)) == plain(bench(row, slow=True))

    check()


def test_an_answer_to_an_empty_prompt_is_not_trained_for_having_a_label_that_the_template_reads(
    tiny_tokenizer, tmp_path
):
    source = CHATML.replace("{{ m.content }}", "{{ m.content }}{{ m.label }}")
    bench = Bench(tiny_tokenizer, chat_template=template_file(tmp_path, source))
    turns = [say("user", ""), say("assistant", "a", label="x"), say("user", "q"), say("assistant", "b", label="y")]
    assert bench.targets({"messages": turns}) == ["by<|im_end|>"]


def test_a_turn_is_not_trained_if_the_template_writes_only_some_of_its_calls_to_a_tool(tiny_tokenizer, tmp_path):
    two_calls = "{% for call in (m.tool_calls or [])[:2] %}{{ call.function | tojson }}{% endfor %}"
    source = CHATML.replace("{{ m.content }}", "{{ m.content }}" + two_calls)
    bench = Bench(tiny_tokenizer, chat_template=template_file(tmp_path, source), allow=UNSHOWN)
    [target] = bench.targets({"messages": [say("user", "q"), calls("Oslo", "Rome")], "tools": TOOLS})
    assert "Oslo" in target and "Rome" in target
    outcome = bench({"messages": [say("user", "q"), calls("Oslo", "Rome", "Bern")], "tools": TOOLS})
    assert outcome.samples == []
    assert outcome.refusal.reason == "tool_call_dropped"


def test_an_empty_user_turn_after_a_tool_s_result_does_not_cost_the_answer(tiny_tokenizer):
    turns = [say("user", "q"), calls("Oslo"), result("Oslo", "cold"), say("user", ""), say("assistant", "Cold.")]
    bench = stock(tiny_tokenizer, "qwen2_5")
    for slow in (False, True):
        outcome = bench({"messages": turns, "tools": TOOLS}, slow=slow)
        assert outcome.dropped == []
        assert bench.turns(outcome)[-1][1] == "Cold.<|im_end|>"
