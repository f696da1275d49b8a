"""Small model-written inputs in the shapes of public data sets and bug reports. `cases/expected.json` has a row each.

`trained` texts lie within a trained stretch. `context` texts are in a sample and are not trained. `never_trained`
texts may also be left out. Where the meaning is uncertain, it is enough that a message has a word of `or_names`.
"""

import json
from pathlib import Path

import pytest

from tests.formats.runs import run
from tests.support import SMOLLM

CASES = Path(__file__).with_name("cases")
EXPECTED = json.loads((CASES / "expected.json").read_text())
ONLY_NAMED = {"last_turn_user.jsonl", "text_with_target.jsonl"}
"""The cases that raysft does not guess at. Every other one must give the right samples."""


@pytest.mark.parametrize("case", EXPECTED, ids=lambda case: case["file"])
def test_a_case_trains_the_right_text_or_names_the_doubt(case):
    result = run(CASES / case["file"], SMOLLM, case.get("template", "").removesuffix(".jinja") or None)
    assert "internal_error" not in result.reasons
    assert not any(mapping in result.messages for mapping in case.get("never_advises", []))
    if case["file"] in ONLY_NAMED:
        assert any(word in result.messages for word in case["or_names"])
        return
    whole = [text.replace("«", "").replace("»", "") for text in result.texts]
    for text in case["trained"]:
        assert any(text in stretch for stretch in result.trained), (text, result.texts, result.messages)
    for text in case.get("context", []):
        assert any(text in sample for sample in whole), (text, result.texts)
    for text in [*case.get("context", []), *case.get("never_trained", [])]:
        # An answer may quote a tool's result.
        quoted = [answer for answer in case["trained"] if text in answer]
        assert quoted or not any(text in stretch for stretch in result.trained), (text, result.texts)


def test_every_case_has_its_row():
    assert {file.name for file in CASES.iterdir()} == {"expected.json", *(case["file"] for case in EXPECTED)}
