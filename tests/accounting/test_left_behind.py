"""What a row holds and its record lacks stops the run, each reading's line works, and ordinary files pass."""

import random
import re
from pathlib import Path

import pytest
import yaml

from raysft.errors import RaysftError
from tests.accounting.decoded import answers, texts
from tests.support import chat, write_jsonl

PASSAGE = "The ferry to the island leaves from the north quay, and takes on no cars in winter. " * 3
ESSAY = "Rye dough holds little gas, so it is proofed once, somewhere warm, until its top cracks. " * 3
ALPACA = (
    "Below is an instruction that describes a task, paired with an input that provides further context. Write a "
    "response that appropriately completes the request.\n\n### Instruction:\n{}\n\n### Input:\n{}\n\n### Response:\n{}"
)


@pytest.fixture
def through(prepared):
    return lambda rows, **keys: prepared(write_jsonl(Path("a.jsonl"), rows), max_length=2000, **keys)


def stop_of(through, rows, **keys):
    with pytest.raises(RaysftError, match="two readings") as stop:
        through(rows, **keys)
    return str(stop.value)


def line_in(message, key):
    return yaml.safe_load(re.search(rf"`({key}: [\[{{].*?[\]}}])`", message)[1])


@pytest.mark.parametrize(
    "row",
    [
        {"question": "When?", "answer": "At six.", "blurb": PASSAGE},
        {"prompt": "When?", "completion": "At six.", "blurb": PASSAGE},
        chat("When?", "At six.", blurb=PASSAGE),
        {"prompt": "When?", "chosen": "At six.", "rejected": "Never.", "blurb": PASSAGE},
    ],
)
def test_a_long_text_stops_the_run_and_each_reading_has_a_line_that_works(through, row):
    message = stop_of(through, [row])
    assert message.startswith("a.jsonl:1: `blurb` holds a long text")
    assert not list(Path("store").rglob("*.parquet"))
    assert PASSAGE.strip() in texts(through([row], **line_in(message, "field_names")))[0]
    for keys in (line_in(message, "ignore_keys"), {"allow": ["left_behind"]}):
        store = through([row], **keys)
        assert answers(store) == ["At six."] and "ferry" not in texts(store)[0]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (chat("When?", "At six.", notes={"steps": PASSAGE.split(",")}), "`notes` holds a long text"),
        (chat("When?", "At six.", earlier=chat("Hello.", "Hi.")["messages"]), "`earlier` holds messages"),
        (
            chat("When?", "At six.", meta={"old": [{"role": "user", "parts": [{"text": "Hi."}]}]}),
            "`meta` holds messages",
        ),
        (chat("When?", "At six.", earlier='[{"role": "user", "content": "Hi."}]'), "`earlier` holds messages"),
        (chat("What is it?", "A door.", pics='["a.png"]'), "`pics` holds an image"),
        (chat("What is it?", "A door.", figure="iVBORw0KGgoAAAA"), "`figure` holds an image"),
        (chat("Sum up.", "No.", kb=f"{PASSAGE} Sum up."), "`kb` holds a long text"),
        (chat("What is it?", "A door.", pic="doors/red.PNG"), "`pic` holds an image"),
        (chat("What is it?", "A door.", meta={"scan": "data:image/png;base64,AAAA"}), "`meta` holds an image"),
        (chat("And then?", "It stops.", parent_id="7"), "`parent_id` holds a link"),
        ({"text": "At six.", "in_reply_to": 7}, "`in_reply_to` holds a link"),
        ({"text": "At six.", "thread": PASSAGE}, "`thread` holds a long text"),
        ({"question": "几点？", "answer": "六点。", "blurb": "渡轮从北码头出发。" * 30}, "`blurb` holds a long text"),
        ({"question": "When?", "answer": "winter", "article": PASSAGE}, "`article` holds a long text"),
        (
            {"messages": [{"role": "user", "content": "When?", "file": PASSAGE}, chat("", "At six.")["messages"][1]]},
            "`file` of a message holds a long text",
        ),
    ],
)
def test_each_kind_of_leftover_is_named_at_its_first_line(through, row, words):
    plain = {"text": "A plain one."} if "text" in row else chat("A plain one?", "Yes.")
    assert stop_of(through, [plain, plain, row, row]).startswith(f"a.jsonl:3: {words}")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "When?", "completion": "At six.", "context": "Mine."},
        chat("When?", "At six.", system="Mine."),
        {"messages": [{"role": "system", "content": "Mine."}, *chat("When?", "At six.")["messages"]]},
    ],
)
def test_the_lines_for_two_texts_lose_neither_nor_the_records_own(through, row):
    rows = [row | {"kb": PASSAGE, "notes": ESSAY}]
    lines = re.findall("`field_names: (.*?)`", stop_of(through, rows))
    names = {file_key: key for line in lines for file_key, key in yaml.safe_load(line).items()}
    [text] = texts(through(rows, field_names=names))
    assert all(part.strip() in text for part in ("Mine.", PASSAGE, ESSAY))


def test_the_first_line_for_earlier_messages_makes_them_history(through):
    rows = [{"prompt": "Who am I?", "completion": "Bo.", "prior": chat("I am Bo.", "Hi.")["messages"]}]
    store = through(rows, **line_in(stop_of(through, rows), "field_names"))
    assert answers(store) == ["Bo."] and "I am Bo." in texts(store)[0]


def test_inspect_says_that_prepare_would_stop(raysft):
    write_jsonl(Path("a.jsonl"), [chat("When?", "At six.", blurb=PASSAGE)])
    assert "`blurb` holds a long text" in " ".join(raysft("inspect", "a.jsonl").out.split())


def linked(*parents):
    turns = chat("Q", "A", "R", "B")["messages"]
    return {
        "messages": [turn | {"uuid": f"m{index}", "parent_uuid": parents[index]} for index, turn in enumerate(turns)]
    }


@pytest.mark.parametrize(
    "row",
    [
        chat("When?", "At six.", id="f" * 300, url="https://example.com/" + "a" * 300, title="A short title"),
        chat(PASSAGE, ESSAY, problem=PASSAGE, solution=ESSAY.strip()),
        chat(PASSAGE, ESSAY, copy=chat(PASSAGE, ESSAY)["messages"]),
        {"instruction": "Sum up.", "input": PASSAGE, "output": "No.", "text": ALPACA.format("Sum up.", PASSAGE, "No.")},
        {"instruction": "Q", "input": "I", "output": "A", "text": ALPACA.format("Q", "I", "A")},
        chat("When?", "At six.", intent=PASSAGE, knowledge=ESSAY, difficulty="easy"),
        chat("Mend it.", "Done.", instance_id="a__b-1", patch=PASSAGE),
        chat("When?", "At six.", file="notes.txt", parent_company="Ferries Ltd", reply_count=3),
        chat("When?", "At six.", parent="Animals", reply_id=3, parent_doc_id=4),
        chat("When?", "At six.", vector=str([0.125] * 50), ids=str(["d1"] * 50), row=" ".join(["0.125"] * 50)),
        linked("root", "m0", "m1", "m2"),
    ],
)
def test_copies_ids_and_what_a_known_schema_leaves_out_pass(through, row):
    assert through([row]).counts["kept"] == 1


@pytest.mark.parametrize("parents", [(None, "m0", None, "m2"), (None, "m0", "m0", "m2")])
def test_messages_that_do_not_stand_as_their_links_say_are_a_doubt(through, parents):
    assert "`parent_uuid` of a message holds a link" in stop_of(through, [linked(*parents)])


def test_the_line_for_linked_rows_makes_their_trees(through):
    rows = [
        {"msg_id": node, "parent_msg_id": parent, "role": role, "text": node}
        for node, parent, role in [("Q", None, "user"), ("A", "Q", "ai"), ("R", None, "user"), ("B", "R", "ai")]
    ]
    store = through(rows, **line_in(stop_of(through, rows), "field_names"))
    assert answers(store) == ["A", "B"] and not any("Q" in text and "R" in text for text in texts(store))


def test_a_title_that_is_long_once_in_a_while_passes(through):
    rows = [chat(f"Q{index}", "A", title=PASSAGE if index == 7 else "A title") for index in range(30)]
    assert through(rows).counts["kept"] == 30


def test_a_mapping_leaves_out_the_answer_that_it_replaces_and_no_more(through):
    row = {"question": "When?", "output": ESSAY, "short": "At six."}
    assert answers(through([row], field_names={"short": "completion"})) == ["At six."]
    assert "`blurb`" in stop_of(through, [row | {"blurb": PASSAGE}], field_names={"short": "completion"})


def test_what_a_transform_gives_is_checked(prepared):
    path = write_jsonl(Path("a.jsonl"), [{"q": "When?", "a": "At six.", "blurb": PASSAGE}])
    with pytest.raises(RaysftError, match="`blurb` holds a long text"):
        prepared({"path": path, "transform": lambda row: row | chat(row["q"], row["a"])})
    assert answers(prepared({"path": path, "transform": lambda row: chat(row["q"], row["a"])})) == ["At six."]


def test_a_key_that_where_or_the_template_reads_is_used(through):
    rows = [chat("When?", "At six.", blurb=PASSAGE)]
    assert through(rows, where="'ferry' in blurb").counts["kept"] == 1
    source = "{{ blurb }}{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
    Path("t.jinja").write_text(source + "{% if add_generation_prompt %}assistant:{% endif %}")
    assert PASSAGE in texts(through(rows, chat_template="t.jinja"))[0]


def with_unknown_text(draw, text):
    """A chat with this text under a new key, in a new part or in a new message, at a random place."""
    turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in chat(*"QARB")["messages"]]
    row = {"messages": turns}
    name = "".join(draw.choices("bcdfgh", k=8))
    turn = draw.choice(turns)
    way = draw.randrange(6)
    if way < 3:
        [row, turn, turn["content"][0]][way][name] = draw.choice([text, [text], {"body": text}])
    elif way == 3:
        turn["content"].insert(draw.randrange(2), {"type": name, "text": text})
    else:
        turns.insert(draw.randrange(5), {"role": name, "content": text} if way == 4 else {"type": name, "body": text})
    return row, name


def test_no_chat_is_trained_without_a_long_text_that_it_holds_anywhere(through):
    draw = random.Random(0)
    for _ in range(40):
        row, name = with_unknown_text(draw, PASSAGE)
        with pytest.raises(RaysftError, match=name):
            through([row])


def test_prompts_that_have_no_answer_are_no_loss(through):
    store = through([chat("Q", "A"), *(chat(f"Q{index}") for index in range(9))])
    assert (store.counts["kept"], store.counts["skipped"]) == (1, 9)
