"""Unread keys are named, each remedy works when it is pasted, and masks, traces and containers give the right text."""

import json
import lzma

import openpyxl
import pytest

from raysft.cli.main import main
from tests.formats.runs import run
from tests.formats.test_cases import CASES
from tests.reading.entries import records, turns
from tests.reading.test_containers import columnar
from tests.support import chat, write_jsonl

END = "<|im_end|>"


@pytest.fixture
def through(tmp_path, tiny_tokenizer):
    return lambda row, *template, **keys: run(
        write_jsonl(tmp_path / "a.jsonl", [row]), tiny_tokenizer, *template, **keys
    )


def two_answers(**keys):
    row = chat("q", "X", "r", "Y")
    row["messages"][1] |= keys
    return row


def test_validate_gives_an_unread_key_with_its_count_and_share(tmp_path, capsys):
    rows = [{"id": index, "prompt": "abcd", "completion": "efg", "note": "one two three"} for index in range(3)]
    main(["validate", write_jsonl(tmp_path / "a.jsonl", rows), "--json"])
    findings = json.loads(capsys.readouterr().out)
    assert [(report["key"], report["count"], report["metadata"]) for report in findings["unread"]] == [
        ("note", 3, False),
        ("id", 3, True),
    ]
    assert findings["unread"][0]["share"] == 13 / 21


@pytest.mark.parametrize(
    ("row", "key", "number", "wanted"),
    [
        ({"text": "Q", "target": "A"}, "field_names", 0, f"«A{END}»"),
        ({"question": "Q", "answer": "A", "body": "B"}, "field_names", 0, "B\n\nQ"),
        ({"question": "Q", "answer": "A", "long_answer": "L"}, "field_names", 0, f"«L{END}»"),
        ({"question": "Q", "answer": "A", "my thought": "T"}, "field_names", 0, "«<think>\nT\n</think>\n\nA"),
        ({"bad_answer": "long and wrong", "good_answer": "A", "my_question": "Q"}, "field_names", 0, f"«A{END}»"),
        ({"messages": [{"toy_input": "Q", "toy_output": "A"}]}, "field_names", 0, f"«A{END}»"),
        (two_answers(mask=0), "field_names", 0, f"assistant\nX{END}"),
        (two_answers(mask=True), "field_names", 1, f"assistant\nX{END}"),
        (two_answers(train_id=7), "ignore_keys", 0, f"X{END}»"),
        (chat("Q", "A", label=0), "ignore_keys", 0, f"A{END}»"),
        (chat("Q", "A", remark="some words here"), "ignore_keys", 0, f"A{END}»"),
    ],
)
def test_a_remedy_works_when_it_is_pasted(through, row, key, number, wanted):
    template = "qwen2_5" if "«A" in wanted or "«L" in wanted or "\nX" in wanted else "qwen3"
    remedy = through(row, template).remedy(key, number)
    after = through(row, template, **remedy)
    assert any(wanted in text for text in after.texts) and not after.problems
    assert after.unread.keys().isdisjoint(remedy[key])


def test_a_rendered_prompt_gets_one_template(through):
    row = {"prompt": f"<|im_start|>user\nQ{END}\n<|im_start|>assistant\n", "completion": "A"}
    assert through(row).texts == through(chat("Q", "A")).texts
    assert through(row, format="completion", special_tokens="allow").texts == [row["prompt"] + "«A<|endoftext|>»"]


def test_no_turn_is_trained_after_a_call_that_the_template_drops(tiny_tokenizer):
    result = run(CASES / "parallel_calls.jsonl", tiny_tokenizer, "smollm2", allow=("tools_dropped", "results_dropped"))
    assert (result.texts, result.reasons) == ([], ["tool_call_dropped"])


def test_the_template_gets_the_keys_that_it_reads(through, tmp_path):
    source = "{{ harbour }}{% for m in messages %}{{ m.role }}{{ m.tide }}:{{ m.content }}<|im_end|>{% endfor %}"
    (tmp_path / "t.jinja").write_text(source + "{% if add_generation_prompt %}assistant:{% endif %}")
    row = chat("Q", "A", harbour="Brest", documents=["d"])
    row["messages"][0]["tide"] = "High"
    assert through(row, str(tmp_path / "t.jinja")).reasons == ["documents_dropped"]
    result = through(row, str(tmp_path / "t.jinja"), allow=("documents_dropped",))
    assert result.texts == [f"BrestuserHigh:Q{END}assistant:«A{END}»"] and not result.unread
    assert "does not read the `documents`" in result.messages


def test_records_that_differ_in_a_key_that_the_template_reads_are_no_duplicates(tmp_path, tiny_tokenizer, capsys):
    source = "{{ harbour }}{% for m in messages %}{{ m.role }}{{ m.tide }}:{{ m.content }}<|im_end|>{% endfor %}"
    (tmp_path / "t.jinja").write_text(source + "{% if add_generation_prompt %}assistant:{% endif %}")
    rows = [
        chat("Q", "A", harbour=harbour, id=index) for index, harbour in enumerate(["Brest", "Cork", "Cork", "Cork"])
    ]
    rows[3]["messages"][0]["tide"] = "High"
    flags = ["--model", tiny_tokenizer, "--chat-template", str(tmp_path / "t.jinja"), "--dedup"]
    main(["prepare", write_jsonl(tmp_path / "a.jsonl", rows), *flags, "--out", str(tmp_path / "store")])
    left_out = map(json.loads, (tmp_path / "store" / "rejects.jsonl").read_text().splitlines())
    assert [(reject["line"], reject["reason"]) for reject in left_out] == [(3, "duplicate")]
    recipe = {"sources": [str(tmp_path / "a.jsonl")], "dedup": True}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    for line in (2, 3):
        capsys.readouterr()
        main(["inspect", "--recipe", str(tmp_path / "recipe.yaml"), *flags[:4], "--line", str(line)])
        assert ("skipped" in capsys.readouterr().out) == (line == 3)


def test_exported_weights_come_back(through):
    row = {"input_ids": [5, 6, 7, 8], "labels": [-100, 6, -100, 8], "weights": [0, 0.5, 0, 1], "line": 1}
    assert through(row).samples[0].targets == [(1, 2, 0.5), (3, 4, 1.0)]


def test_xlsx_and_xz_give_the_rows_of_the_plain_file(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Tides"], ["Question", "Answer"], ["two\nlines", 42]):
        book.active.append(row)
    book.create_sheet("Notes").append(["made on Monday"])
    book.save(tmp_path / "a.xlsx")
    (tmp_path / "a.jsonl.xz").write_bytes(lzma.compress(b'{"question": "two\\nlines", "answer": 42}'))
    assert records(tmp_path / "a.xlsx") == [*records(tmp_path / "a.jsonl.xz"), "unread_sheet"]
    assert turns(records(tmp_path / "a.xlsx")[0]) == [("user", "two\nlines"), ("assistant", "42")]


def test_a_saved_data_set_gives_its_rows_once(tmp_path):
    for name in ("data-00000-of-00001.arrow", "data-00000-of-00002.arrow", "cache-0a1b.arrow"):
        (tmp_path / name).write_bytes(columnar("new_stream", [{"text": name}]))
    (tmp_path / "state.json").write_text('{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}')
    assert [record.prompt for record in records(tmp_path)] == ["data-00000-of-00001.arrow"]


def test_a_quote_that_may_swallow_rows_is_named(tmp_path, tiny_tokenizer):
    (tmp_path / "a.csv").write_text('question,answer\nStart,"Four score\nHow tall?,6 feet 2"\n')
    assert "a.csv:1, a quoted cell runs over lines" in run(tmp_path / "a.csv", tiny_tokenizer).messages
