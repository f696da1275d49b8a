"""The data card says where the data is from and shows no secret, also in an object store."""

import json
import random
from pathlib import Path

import yaml
from huggingface_hub import DatasetCard
from markdown_it import MarkdownIt

from raysft import files
from tests.cluster.conftest import s3  # noqa: F401
from tests.cluster.servers import KEY, SECRET
from tests.interop.stores import random_chats, taught_by, taught_in
from tests.support import CHATML, chat, write_jsonl

QUESTION = "Which of the rivers that run down to the northern sea carries the most water in early spring?"
COMMIT = "0123456789abcdef0123456789abcdef01234567"


def tables_of(card):
    """Return the text of each row's cells, as a page shows them."""
    rows = []
    for token in MarkdownIt("commonmark").enable("table").parse(card.text):
        assert not {"html_block", "html_inline", "link_open"} & {
            element.type for element in [token, *(token.children or ())]
        }
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline" and token.level > 1:
            rows[-1].append("".join(child.content for child in token.children))
    return rows


def test_the_card_says_where_the_data_is_from_and_nothing_of_this_machine(raysft, prepared, tmp_path, tiny_tokenizer):
    odd = "<img src=x> | `a` [b](c).jsonl"
    records = [*random_chats(random.Random(0), 8), chat(QUESTION, "That one."), chat("unanswered")]
    Path("edits.py").write_text("def same(row):\n    return row\n")
    Path("own.jinja").write_text(CHATML)
    sources = [
        {"path": write_jsonl(tmp_path / "private/a.jsonl", records), "transform": f"{tmp_path}/edits.py:same"},
        {"path": write_jsonl(tmp_path / "odd.jsonl", [chat("q", "a")]), "name": odd, "repeat": 3},
        {"path": write_jsonl(Path("org/set"), [chat("other", "a")]), "system": f"Read {tmp_path}/notes.txt\n```"},
    ]
    variables = {"api_key": "sk-hush", "home": "https://me:hunter22@example.com/a?sig=hush"}
    benchmark = write_jsonl(tmp_path / "private/quiz.jsonl", [{"question": QUESTION}, {"question": "Why " * 20}])
    keys = {
        "decontaminate": [{"path": benchmark, "key": "question"}],
        "template_variables": variables,
        "chat_template": str(tmp_path / "own.jinja"),
    }
    prepared(*sources, max_length=250, **keys)
    manifest = json.loads(Path("store/manifest.json").read_text())
    manifest["recipe"]["sources"][2]["revision"] = COMMIT  # as for a data set on the Hub
    Path("store/manifest.json").write_text(json.dumps(manifest))

    assert raysft("export", "store", "--for", "verl", "--to", "out").status == 0
    card = DatasetCard.load("out/README.md")
    assert card.data.source_datasets == ["org/set"]
    rows = tables_of(card)
    assert ["a.jsonl", "none", "10 read − 1 contaminated − 1 no_target = 8 kept", "1.00"] in rows
    assert [f"odd.jsonl, name {odd}", "none", "1 read = 1 kept", "3.00"] in rows
    assert ["org/set", COMMIT, "1 read = 1 kept", "1.00"] in rows
    assert ["quiz.jsonl", "none", "2", "1"] in rows
    recipe = yaml.safe_load(MarkdownIt().parse(card.text)[-1].content)
    assert (recipe["max_length"], recipe["sources"][0]["transform"]) == (250, "edits.py:same")
    assert recipe["decontaminate"] == [{"path": "quiz.jsonl", "key": "question"}]
    assert f"That of `{Path(tiny_tokenizer).name}`" in card.text
    for file in Path("out").rglob("*"):
        text = file.read_text(errors="replace") if file.is_file() else ""
        for private in (tmp_path.name, str(Path(tiny_tokenizer).parent), "private/", "hush", "hunter22", QUESTION):
            assert private not in text, file


def test_an_export_goes_from_one_bucket_to_another_and_shows_no_credential(raysft, prepared, s3):  # noqa: F811
    files.move(write_jsonl(Path("a.jsonl"), random_chats(random.Random(0), 20)), s3.url("exports/a.jsonl"))
    store = prepared(s3.url("exports/a.jsonl"), out=s3.url("exports/store"), max_length=250)
    arguments = ["export", store.path, "--for", "trl", "--to", s3.url("exports/packs")]
    done = raysft(*arguments)
    assert yaml.safe_load(done.out)["dataset_name"] == "./packs" and "./packs" in done.err
    assert "Already written: 1 of 1 file" in raysft(*arguments).err
    for name, info in files.list_files(s3.url("exports/packs")).items():
        files.write_bytes(files.locate(f"packs/{name}"), files.read_bytes(info.location))
    assert taught_in(Path("packs/train"), "trl") == taught_by(store.samples())
    assert yaml.safe_load(done.out)["chat_template_path"] == "./packs/tokenizer/chat_template.jinja"
    assert Path("packs/tokenizer/chat_template.jinja").read_text() == CHATML
    card = Path("packs/README.md").read_text()
    assert "/exports/a.jsonl`" in card and "127.0.0.1" not in card
    assert not any(secret in done.out + done.err + card for secret in (KEY, SECRET))
