"""What is a secret and what is none, in every container, and that no output shows one."""

import base64
import csv
import gzip
import json
import random
import re
import string
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raysft.accounting.secret_kinds import SHAPES, end_of_secret
from raysft.accounting.secrets import secret_in, without_secrets
from raysft.errors import RaysftError
from raysft.formats.secrets import clean_lines, secrets_by_row
from raysft.reading.excerpts import Excerpt
from raysft.recipe.reading import Limits
from tests.accounting.decoded import answers
from tests.support import CHATML, chat, write_jsonl

DICE = random.Random(0)
DASHES = "-" * 5
HEADER = f"{DASHES}BEGIN RSA PRIVATE" + f" KEY{DASHES}"
FOOTER = HEADER.replace("BEGIN", "END")


def drawn(length, characters=string.ascii_letters + string.digits, dice=DICE):
    return "".join(dice.choices(characters, k=length))


def token_of(shape, dice=DICE):
    characters = re.findall(f"[{shape.characters}]", string.printable)
    length = shape.length if shape.is_exact else 48
    return shape.opening + drawn(length - 2, characters, dice) + "7Q"


KEY_LINES = [base64.b64encode(DICE.randbytes(48)).decode() for _ in range(3)]
PEM = "\n".join([HEADER, *KEY_LINES, "Zq4w9Q==", FOOTER])
TOKENS = [token_of(shape) for shape in SHAPES[1:]]
TOKEN = "gh" + "p_" + drawn(36)
BEFORE = ["", "\x1b[0m", "\x1b[1;32m", "\n+", "curl -u", "key", "a", "X", "7", "\t", "é", "%3D", "\\n", "a/b_"]


def escaped(text, dice):
    """JSON in which some letters, digits and signs are escapes."""
    characters = [f"\\u{ord(each):04x}" if dice.random() < 0.2 else json.dumps(each)[1:-1] for each in text]
    return '"' + "".join(characters).replace("/", "\\/") + '"'


@pytest.mark.parametrize("before", BEFORE)
def test_a_secret_is_found_and_masked_whatever_stands_before_it(before):
    dice = random.Random(before)
    for secret in [*TOKENS, PEM]:
        text = f"see {before}{secret} there"
        for written in (text, json.dumps(text), json.dumps(json.dumps(text)), json.dumps(escaped(text, dice))):
            assert secret_in(written), written
        if secret != PEM:
            assert without_secrets(text) == f"see {before}*** there"
            assert json.loads(without_secrets(escaped(text, dice))).endswith("*** there")


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(f"+{line}" for line in PEM.split("\n")),
        "\n".join(f"{number:6}\t{line}" for number, line in enumerate(PEM.split("\n"))),
        " +\n".join(f'    "{line}\\n"' for line in PEM.split("\n")),
        PEM.replace("\n", ""),
        PEM.replace("\n", "\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,0F1E2D3C4B5A69788796A5B4C3D2E1F0\n\n", 1),
        PEM.replace("\n", "\n" + " " * 48),
        PEM.replace("\n", "\nconfig/credentials/service.pem-12-"),
    ],
    ids=["diff", "numbered", "code", "one line", "encrypted", "indented", "grep"],
)
def test_a_private_key_is_masked_to_its_end(text):
    assert secret_in(json.dumps(text)) == "a private key"
    assert not any(line[:8] in without_secrets(text) for line in [*KEY_LINES, "Zq4w9Q=="])


def test_tokens_in_a_list_or_a_url_and_hexadecimal_keys_are_found():
    for shape in SHAPES[1:]:
        assert without_secrets("\n".join("+" + token_of(shape) for _ in range(3))) == "+***\n+***\n+***"
        assert secret_in(f"https://example.org/{'some/long/path/' * 6}{token_of(shape)}")
    for before in ("=", "\\n", "\x1b[0m", " -u"):
        assert secret_in(before + "sk" + "-" + drawn(32, "0123456789abcdef"))
    assert secret_in("key" + "sk" + "-or-v1-" + drawn(64, "0123456789abcdef"))
    assert secret_in("sk" + "-None-" + drawn(48))


NO_SECRETS = [
    "AK" + "IAIOSFODNN7EXAMPLE",
    "AK" + "IAI44QH8DHBEXAMPLE",
    "sk-" + "x" * 48,
    "sk-" + "proj-" + "X" * 48,
    "sk-" + "ant-api03-" + "x" * 40,
    "sk-" + "1234567890abcdef" * 2,
    "gh" + "p_" + string.ascii_lowercase + string.digits,
    "hf" + "_YourHuggingFaceTokenGoesInThisPlace",
    "sk-" + "ant-your-api-key-goes-here",
    "xox" + "b-your-slack-bot-token-value",
    "xox" + "b-1234567890-1234567890-abcdefghijklmnop",
    "task-" + drawn(32, "0123456789abcdef"),
    "disk-" + drawn(24),
    "flask-admin-sqlalchemy-dashboard-v2",
    "https://example.org/fla" + "sk-admin-tutorial-for-beginners-3f9a1c7be2d4",
    "ta" + "sk-proj-0779876f-dd1f-4a36-b011-3856f46a79fb",
    "ta" + "sk-or-feature-i18n-k8s-e2e-setup",
    "hf" + "_DownloadModelFromHubWithRetriesV2",
    "sk-" + "a1b2c3d4e5f6g7h8i9j0k1l2m3n4",
    "gh" + "p_aBcDeFgHiJkLmNoPqRsTuVwXyZ0123456789",
    "gh" + "s_16C7e42F292c6912E771" + drawn(16),
    "AI" + "zaSyDaGmWKa4JsXZ-HjGw7" + drawn(15),
    "ask-or-tell-the-user-about-the-change",
    "risk-assessmentframeworkforsmallbanks",
    "hf" + "_loadPretrainedModelFromLocalCache",
    "MKTLLVAK" + "IAGHWQERTYPLMNVCDS",
    "AS" + "IAPACIFICECONOMICS",
    f'pem.replace("{HEADER}", "").replace("{FOOTER}", "")',
    f'if (text.startsWith("{HEADER}")) {{ // src/main/java/org/acme/security/keys/PemKeyLoader',
    f"{HEADER}\n{KEY_LINES[0]}...\n{FOOTER}",
    f"{HEADER}\n{'X' * 64}\n{FOOTER}",
    f"{HEADER}\n...\n{FOOTER}\n{DASHES}BEGIN CERTIFICATE{DASHES}\n{KEY_LINES[0]}",
]


def test_examples_placeholders_and_words_are_no_secrets():
    assert [text for text in NO_SECRETS if secret_in(text) or secret_in(json.dumps(text))] == []


def test_a_chance_match_in_base64_is_no_secret():
    dice = random.Random(1)
    data = dice.randbytes(600)
    url_safe = base64.urlsafe_b64encode(data).decode()
    for token in TOKENS:
        if "." not in token:
            assert not secret_in(url_safe[:400] + token + url_safe[400:])
            assert not secret_in(url_safe + token + "==")
    chance = "AI" + "za" + drawn(35)
    in_lines = base64.encodebytes(data).decode()[: 77 * 5 + 37] + chance + "\nQUJD"
    assert not secret_in(in_lines) and not secret_in(json.dumps(in_lines))


def slowly(text):
    """The kinds of the secrets in a decoded text, by trying each opening at each place."""
    data = text.encode()
    places = [
        (shape, index)
        for shape in SHAPES
        for index in range(len(data))
        if data.startswith(shape.opening.encode(), index)
    ]
    return {shape.kind for shape, index in places if end_of_secret(shape, data, index)}


def test_a_batch_s_search_agrees_with_the_slow_search_of_each_text():
    dice = random.Random(2)
    texts = []
    for _ in range(150):
        middle = dice.choice([dice.choice(TOKENS), dice.choice(TOKENS)[:18], dice.choice(NO_SECRETS), PEM, "plain"])
        texts.append(dice.choice(BEFORE) + middle + dice.choice(["", " and on", '"', "\n"]))
    wanted = {index: kinds for index, kinds in enumerate(map(slowly, texts)) if kinds}
    lines = [memoryview(f'{{"text": {escaped(text, dice)}}}'.encode()) for text in texts]
    for rows in (lines, [{"a": [{"text": text}]} for text in texts], [{text: 1, "cut": "\ud83d"} for text in texts]):
        by_row = secrets_by_row(rows, Limits())
        assert {index: {secret.kind for secret in secrets} for index, secrets in by_row.items()} == wanted
    assert 30 < len(wanted) < 120


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])


CONTAINERS = {
    "a.jsonl": write_jsonl,
    "a.json": lambda path, rows: path.write_text(json.dumps(rows, indent=1)),
    "a.jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode())),
    "a.parquet": lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path),
    "a.csv": write_csv,
}
FORMATS = {
    "chat": lambda text: chat("Q", text),
    "alpaca": lambda text: {"instruction": text, "output": "A"},
    "text": lambda text: {"text": text},
    "unread key": lambda text: chat("Q", "A", note=text),
    "tree": lambda text: {"prompt": {"role": "user", "text": "Q", "replies": [{"role": "assistant", "text": text}]}},
}
CASES = [("a.jsonl", name) for name in FORMATS] + [(file, "alpaca") for file in CONTAINERS] + [("a.parquet", "chat")]


@pytest.mark.parametrize("file, format_name", sorted(set(CASES)))
def test_only_the_record_with_a_secret_is_left_out(prepared, file, format_name):
    texts = [f"t{number}" for number in range(100)]
    texts[70] = f"\x1b[0m{TOKEN}"
    texts[71] = NO_SECRETS[0]
    CONTAINERS[file](Path(file), list(map(FORMATS[format_name], texts)))
    store = prepared(file, max_length=256)
    (refusal,) = store.rejects()
    assert (refusal["reason"], store.counts["kept"]) == ("secret", 99)
    assert refusal["line"] == 71 and "GitHub" in refusal["detail"]


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.binary(), pa.dictionary(pa.int32(), pa.string())])
def test_only_the_arrow_batches_with_a_secret_are_searched_by_row(kind):
    texts = pa.array([TOKEN if number in (25, 49) else f"t{number}" for number in range(50)]).cast(kind)
    table = pa.table({"rows": pa.ListArray.from_arrays(range(51), texts)})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=10)
    clean = clean_lines(Excerpt("a.arrow", "arrow", sink.getvalue().to_pybytes(), 1))
    assert clean == (set() if pa.types.is_dictionary(kind) else {*range(1, 21), *range(31, 41)})


def test_a_transform_or_an_ignored_key_takes_a_secret_away_and_a_transform_may_bring_one(prepared):
    write_jsonl(Path("a.jsonl"), [chat("Q", "A", note=TOKEN), chat("R", "B")])
    assert answers(prepared("a.jsonl", ignore_keys=["note"])) == ["A", "B"]
    Path("edit.py").write_text(f"def row(r):\n    return r | {{'note': '' if 'note' in r else '{TOKEN}'}}\n")
    assert answers(prepared({"path": "a.jsonl", "transform": "edit.py:row"}, out="edited")) == ["A"]


def test_an_ignored_key_that_is_read_all_the_same_is_searched(prepared):
    write_jsonl(Path("a.jsonl"), [{"text": TOKEN}, {"text": "plain"}])
    assert [refusal["reason"] for refusal in prepared("a.jsonl", ignore_keys=["text"]).rejects()] == ["secret"]


def has_a_piece(text):
    return any(TOKEN[start : start + 8] in text for start in range(len(TOKEN) - 7))


def test_no_output_shows_a_secret_that_is_allowed_or_in_the_recipe(prepared, raysft, capsys):
    words = " ".join(f"w{chr(97 + number % 26)}{chr(97 + number // 26)}" for number in range(60))
    rows = [
        chat("Q", f"Use {TOKEN}."),
        chat(f"{TOKEN} {words}", "A"),
        chat(f"{TOKEN} {words} too", "A"),
        {"messages": [{"role": "x" * 35 + TOKEN, "content": "Q"}]},
        {"y" * 35 + TOKEN: 1},
        chat("R", "B", n="z" * 35 + TOKEN),
    ]
    write_jsonl(Path("a.jsonl"), rows)
    source = {"path": "a.jsonl", "system": f"The key is {TOKEN}", "where": "n == None or n > 1"}
    keys = {"allow": ["secret"], "dedup": "near", "max_rejects": 1, "max_lost": 1, "max_length": 512}
    store = prepared(source, template_variables={"keys": [TOKEN]}, **keys)
    assert f"Use {TOKEN}." in answers(store) and store.counts["rejected"] == 3
    outputs = [capsys.readouterr().err]
    for command in [
        "inspect store",
        "inspect store --line 1 --tokens",
        "inspect a.jsonl --line 1-6 --allow secret",
        "report store --to report.html",
        "export store --for trl --to out",
    ]:
        done = raysft(*command.split())
        assert done.status == 0, done.err
        outputs += [done.out, done.err]
    assert "The key is ***" in outputs[1] and "***" in outputs[3]
    files = ["report.html", "out/README.md", "store/manifest.json", "store/rejects.jsonl"]
    assert not any(map(has_a_piece, [*outputs, *(Path(file).read_text() for file in files)]))
    with pytest.raises(RaysftError, match="was prepared with template_variables") as raised:
        prepared(source, template_variables={"keys": [TOKEN + "7"]}, overwrite=False, **keys)
    assert not has_a_piece(str(raised.value))


def test_neither_a_template_s_refusal_nor_a_recipe_s_mistake_shows_a_secret(prepared):
    refusing = "{% if messages[-1].content == 'B' %}{{ raise_exception('not with ' + key) }}{% endif %}"
    Path("t.jinja").write_text(refusing + CHATML)
    write_jsonl(Path("a.jsonl"), [chat("Q", "A"), chat("R", "B")])
    store = prepared("a.jsonl", chat_template="t.jinja", template_variables={"key": TOKEN}, max_rejects=1)
    assert [refusal["detail"][-12:] for refusal in store.rejects()] == ["not with ***"]
    with pytest.raises(RaysftError, match="template_variables") as raised:
        prepared("a.jsonl", template_variables="x" * 55 + TOKEN)
    assert not has_a_piece(str(raised.value))
