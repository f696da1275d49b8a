"""Drawn templates, rows and recipes, against transformers, the definition, and the same rows in another order."""

from pathlib import Path

import pytest

from tests.differential.cases import Case, drawn_case
from tests.differential.judge import check
from tests.differential.rows import Rows
from tests.samples.building import calls, say
from tests.samples.conformance import names
from tests.support import CHATML, chat, stock_template


@pytest.mark.parametrize("name", names())
def test_a_stock_template(name):
    check(drawn_case(name, name, size=4, endless=0))


@pytest.mark.parametrize("seeds", [range(first, first + 10) for first in range(0, 40, 10)], ids=str)
def test_drawn_templates(seeds):
    assert sum(check(drawn_case(seed, size=8, endless=0)) for seed in seeds) > 100


@pytest.mark.parametrize("layout", ["flat", "tree"])
def test_thousands_of_short_turns_get_their_own_tokens_and_leave_their_neighbours_theirs(layout):
    dice = Rows(0)
    rows = [chat(dice.tag(), dice.tag()), dice.endless_chat(), chat(dice.tag(), dice.tag())]
    assert check(Case(CHATML, {"layout": layout, "max_length": 1200}, rows)) == 8


@pytest.mark.parametrize("exchanges", [3, 9])
def test_a_turn_s_context_does_not_depend_on_the_records_before_it(exchanges):
    """This template shows the reasoning of the last answer alone, even after a user has spoken again."""
    dice = Rows(0)

    def row(thinks):
        answers = [f"<think>{dice.tag()}</think>{dice.tag()}" if thought else dice.tag() for thought in thinks]
        messages = []
        for answer in answers:
            messages += [say("user", dice.tag()), say("assistant", answer)]
        return {"messages": messages}

    plain = [False] * exchanges
    rows = [row(plain), *(row([*plain[:index], True, False]) for index in range(exchanges))]
    rows += [row([*plain[:index], True, *plain[index + 1 :]]) for index in range(exchanges)]
    assert check(Case(Path(stock_template("lfm2_v3")).read_text(), {}, rows))


def test_a_template_with_no_end_token():
    source = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    )
    assert check(Case(source, {}, [chat("t1x", "t2x"), chat("t3x", "t4x", "t5x", "t6x")])) == 3


@pytest.mark.parametrize(
    "written",
    [
        "{{ ('' | safe) + m.content }}",
        "{{ ('' | e) + m.content }}",
        "{{ m.content + ('' | safe) }}",
        "{{ ('' | forceescape).join([m.content]) }}",
        "{{ ('#' | safe).replace('#', m.content) }}",
        "{% autoescape true %}{{ m.content }}{% endautoescape %}",
    ],
)
def test_a_template_that_escapes_a_text(written):
    source = CHATML.replace("{{ m.content }}", written)
    assert check(Case(source, {}, [chat(f"t{index}x <b> & c", f"t{index}0x") for index in range(1, 9)])) == 8


@pytest.mark.parametrize("asked", ["", "t3x <b>"])
def test_a_turn_that_rewrites_the_history_is_not_trained_with_that_history(asked):
    """A call hides earlier thoughts, and the request before it cannot be found as it was given."""
    hidden = "m.content.split('</think>')[-1] if messages[-1].tool_calls else m.content"
    written = (
        f"{{{{ m.content | e if m.role == 'user' else ({hidden}) }}}}{{{{ m.tool_calls | tojson if m.tool_calls }}}}"
    )
    messages = [say("user", "t0x"), say("assistant", "<think>t1x</think>t2x"), say("user", "t5x"), say("user", asked)]
    case = Case(CHATML.replace("{{ m.content }}", written), {}, [{"messages": [*messages, calls("t4x")]}])
    assert not case.samples(case.job(), [0])


def test_a_pair_whose_chosen_answer_is_empty_is_read_alone_as_it_is_among_others():
    rows = [{"prompt": "t1x", "chosen": "t2x", "rejected": "t3x"}, {"prompt": "t4x", "chosen": "", "rejected": "t5x"}]
    case = Case(CHATML, {"objective": "binary"}, rows)
    assert [sample.score for sample in case.samples(case.job(), [1])[1]] == [0.0]
    assert check(case)
