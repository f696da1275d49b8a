"""ChatGPT's export."""

import pytest

from tests.logs.paths import paths


def export(*nodes):
    """Each node is its key, its parent's key, its role, its content and perhaps more fields of its message."""
    mapping = {"root": {"message": None, "parent": None}}
    for key, parent, role, content, *more in nodes:
        if isinstance(content, str):
            content = {"content_type": "text", "parts": [content]}
        mapping[key] = {"parent": parent, "message": {"author": {"role": role}, "content": content, **dict(*more)}}
    return {"title": "A title", "mapping": mapping}


def test_chatgpt(tmp_path):
    row = export(
        ("s", "root", "system", ""),
        ("u", "s", "user", "Q"),
        ("t", "u", "assistant", {"content_type": "thoughts", "thoughts": [{"content": "T"}]}),
        ("r", "t", "assistant", {"content_type": "reasoning_recap", "content": "Thought for 2 seconds"}),
        ("c", "r", "assistant", {"content_type": "code", "text": "1+1"}, {"recipient": "python"}),
        ("o", "c", "tool", {"content_type": "execution_output", "text": "2"}),
        ("a", "o", "assistant", "A"),
        ("b", "u", "assistant", "B"),
        ("cut", "u", "assistant", "Ha", {"metadata": {"finish_details": {"type": "interrupted"}}}),
        ("v", "b", "user", "R", {"metadata": {"attachments": [{"name": "a.pdf"}]}}),
        ("w", "v", "assistant", "C"),
        ("edit", "s", "user", "P"),
        ("d", "edit", "assistant", "D"),
    )
    assert paths([row], tmp_path) == ["Q ~T+python(1+1)* 2 A*", "Q B*", "Q Ha", "context_not_logged", "P D*"]


def chain(*messages):
    nodes = []
    parent = "root"
    for index, message in enumerate(messages):
        nodes.append((str(index), parent, *message))
        parent = str(index)
    return export(*nodes)


ASK = ("user", "Q")
ANSWER = ("assistant", "A")
CALL = ("assistant", {"content_type": "code", "text": "x"}, {"recipient": "web"})
IMAGE = {"content_type": "multimodal_text", "parts": [{"content_type": "image_asset_pointer", "asset_pointer": "f"}]}
INSTRUCTIONS = {"user_context_message_data": {"about_user_message": "I sail.", "about_model_message": "Be brief."}}
CHATS = {
    "older custom instructions": (
        [("system", "", {"metadata": INSTRUCTIONS}), ASK, ANSWER],
        ["I sail.\n\nBe brief. Q A*"],
    ),
    "a quoted reply": ([("user", "Q", {"metadata": {"targeted_reply": "tide"}}), ANSWER], ["> tide\n\nQ A*"]),
    "a summary of the turn": (
        [(*ASK, {"metadata": {"turn_summary": "They asked, and I answered."}}), ANSWER, ASK, ANSWER],
        ["Q A* Q A*"],
    ),
    "o1's reasoning": ([ASK, ("tool", "T", {"author": {"role": "tool", "name": "a8km123"}}), ANSWER], ["Q ~T+A*"]),
    "a label for the screen": ([ASK, (*ANSWER, {"metadata": {"reasoning_title": "Working it out"}})], ["Q A*"]),
    "a quoted page": (
        [ASK, CALL, ("tool", {"content_type": "tether_quote", "title": "T", "url": "u", "text": "P"}), ANSWER],
        ["Q web(x)* T\n\nu\n\nP A*"],
    ),
    "code that prints nothing": (
        [ASK, CALL, ("tool", {"content_type": "execution_output", "text": ""}), ANSWER],
        ["Q web(x)*  A*"],
    ),
    "a search with no result": (
        [ASK, CALL, ("tool", "", {"recipient": "assistant"}), ANSWER],
        ["Q web(x)*", "context_not_logged"],
    ),
    "a tool's image": ([ASK, CALL, ("tool", IMAGE), ANSWER], ["Q web(x)*", "context_not_logged"]),
    "a citation": ([ASK, ANSWER, ASK, ("assistant", "B【3†source】")], ["Q A* Q", "context_not_logged"]),
}


@pytest.mark.parametrize("name", CHATS)
def test_each_answer_has_the_context_that_the_model_had(tmp_path, name):
    messages, wanted = CHATS[name]
    assert paths([chain(*messages)], tmp_path) == wanted


@pytest.mark.parametrize(
    ("text", "arguments"),
    [('{"of": "a boat", "n": 2}', "a boat,2"), ('{\n  "of": "a boat"\n}', "a boat"), ("{}", ""), ("{1, 2}", "{1, 2}")],
)
def test_a_call_in_json_has_its_own_arguments_however_it_is_spaced(tmp_path, text, arguments):
    row = chain(ASK, ("assistant", text, {"recipient": "draw"}), ("tool", "R"), ANSWER)
    assert paths([row], tmp_path) == [f"Q draw({arguments})* R A*"]


def test_a_gpts_instructions_are_not_in_the_export(tmp_path):
    row = chain(ASK, ANSWER)
    assert paths([row | {"gizmo_id": None}], tmp_path) == ["Q A*"]
    assert paths([row | {"gizmo_id": "g-1"}], tmp_path) == ["context_not_logged"]
    assert paths([row | {"gizmo_id": "g-1"}], tmp_path, ignore_keys=["gizmo_id"]) == ["Q A*"]


@pytest.mark.parametrize(
    "ending",
    [
        {"status": "finished_partial_completion"},
        {"metadata": {"finish_details": {"type": "content_filter"}}},
        {"metadata": {"is_complete": False}},
    ],
)
def test_an_answer_or_a_call_that_did_not_finish_is_context(tmp_path, ending):
    assert paths([chain(ASK, ("assistant", "Ha", ending), ASK, ANSWER)], tmp_path) == ["Q Ha Q A*"]
    call = (*CALL[:2], CALL[2] | ending)
    assert paths([chain(ASK, call, ("tool", "R"), ANSWER)], tmp_path) == ["Q web(x) R A*"]


def test_an_answer_that_goes_on_after_its_limit_is_one_turn(through):
    start = ("assistant", "High", {"metadata": {"finish_details": {"type": "max_tokens"}}})
    assert through([chain(ASK, start, ("assistant", " tide"))]).texts[0].endswith("High« tide<|im_end|>»\n")
