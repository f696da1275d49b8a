"""`raysft diff` matches records by content, and says why one went and what changed in it."""

import json
import random
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from raysft.inspecting.diff import buckets, hashes
from raysft.inspecting.diff.findings import diff_findings
from raysft.preparing import sharding
from tests.support import chat, write_jsonl, write_tokenizer

CHATS = [chat(f"question {number}", f"answer {number} by the river") for number in range(20)]
TOO_LONG = chat("word " * 200, "no")


@pytest.fixture
def store_of(prepared):
    """Return a function that prepares these rows, always from a file of the same name, into a new store."""
    numbers = iter(range(1000))

    def prepare(rows, source=None, **keys):
        write_jsonl(Path("data.jsonl"), rows)
        keys = {"max_rejects": 1, "max_lost": 1, **keys}
        return prepared({"path": "data.jsonl", **(source or {})}, out=f"store{next(numbers)}", **keys)

    return prepare


def counts(same=0, added=0, removed=0, changed=0):
    return {"same": same, "added": added, "removed": removed, "changed": changed}


def lines(findings, kind):
    return [example["line"] for example in findings["examples"][kind]]


def old_and_new_lines(findings):
    return [(example["old"]["line"], example["line"]) for example in findings["examples"]["changed"]]


def reasons(findings):
    return {example["line"]: example["reasons"] for example in findings["examples"]["removed"]}


def text_of(pieces):
    return "".join(piece["text"] for piece in pieces)


def test_records_that_only_moved_are_the_same_in_any_file_layout_and_packing(prepared):
    old = prepared(write_jsonl(Path("a.jsonl"), CHATS), out="old")
    sources = [write_jsonl(Path("b.jsonl"), CHATS[:7][::-1]), write_jsonl(Path("c.jsonl"), CHATS[7:])]
    findings = diff_findings(old, prepared(*sources, out="new", layout="tree", pack_length=300, seed=5))
    assert findings["records"] == counts(same=20)
    assert findings["moved"] == 20
    assert findings["examples"]["same"][0] == {"source": "b.jsonl", "line": 1, "old": {"source": "a.jsonl", "line": 7}}
    assert {setting["key"] for setting in findings["settings"]} == {"layout", "pack_length", "seed", "path"}


def test_an_edited_answer_or_prompt_is_a_change_wherever_the_record_went(store_of):
    rows = [*CHATS[2:], chat("question 0", "answer 0 by the sea"), chat("a new question", "answer 1 by the river")]
    findings = diff_findings(store_of(CHATS), store_of(rows))
    assert findings["records"] == counts(same=18, changed=2)
    assert old_and_new_lines(findings) == [(1, 19), (2, 20)]
    [difference] = findings["examples"]["changed"][0]["differences"]
    assert difference["kind"] == "tokens"
    assert (text_of(difference["old"]["text"]), text_of(difference["new"]["text"])) == (" river", " sea")


def test_another_record_on_the_same_line_is_no_change(store_of):
    findings = diff_findings(store_of(CHATS), store_of([*CHATS[:19], chat("bread?", "gardens")], seed=1))
    assert findings["records"] == counts(same=19, added=1, removed=1)
    assert "gardens" in text_of(findings["examples"]["added"][0]["text"])


def test_an_answer_that_many_records_have_does_not_pair_two_of_them(store_of):
    rows = [chat(f"is it {number}?", "yes") for number in range(9)]
    assert diff_findings(store_of(rows[:8]), store_of(rows[1:]))["records"] == counts(same=7, added=1, removed=1)


def test_a_prompt_that_many_records_have_pairs_those_on_one_line(store_of):
    rows = [chat("hello", f"reply {number}") for number in range(5)]
    findings = diff_findings(store_of(rows), store_of([*rows[:2], chat("hello", "edited"), *rows[3:]]))
    assert findings["records"] == counts(same=4, changed=1)
    assert old_and_new_lines(findings) == [(3, 3)]


def test_a_mask_that_differs_is_shown_at_its_tokens(store_of):
    rows = [chat("one", "the first reply", "two", "the second")]
    findings = diff_findings(store_of(rows), store_of(rows, source={"train_on": "last"}))
    assert findings["settings"] == [{"key": "train_on", "source": "data.jsonl", "old": None, "new": "last"}]
    [difference] = findings["examples"]["changed"][0]["differences"]
    assert difference["kind"] == "mask"
    assert text_of(difference["old"]["text"]) == "the first reply<|im_end|>"
    assert [{piece["weight"] for piece in difference[store]["text"]} for store in ("old", "new")] == [{1}, {0}]


def test_a_branch_that_was_cut_from_a_tree_is_shown_as_gone(store_of):
    def tree(*answers):
        replies = [{"role": "assistant", "text": answer} for answer in answers]
        return [{"prompt": {"role": "prompter", "text": "which?", "replies": replies}}]

    [example] = diff_findings(store_of(tree("bread", "music")), store_of(tree("bread")))["examples"]["changed"]
    [difference] = example["differences"]
    assert example["summary"][0] == "samples: 2 → 1"
    assert (text_of(difference["old"]["text"]), difference["new"]["text"]) == ("music<|im_end|>\n", [])


def test_under_another_template_and_tokenizer_the_right_records_are_paired(store_of):
    model = write_tokenizer(Path("other"), specials=("</s>", "<a>", "<b>", "<c>"))
    findings = diff_findings(store_of(CHATS[:10]), store_of(CHATS[2:10], model=model, chat_template="plain"))
    assert findings["records"] == counts(removed=2, changed=8)
    assert old_and_new_lines(findings) == [(line + 2, line) for line in range(1, 9)]
    assert "tokenizer.json" in {setting["key"] for setting in findings["tokenizer"]}
    assert any(line.startswith("-") and "im_start" in line for line in findings["template"])


def test_records_with_nothing_in_common_pair_by_line_once_a_setting_explains_it(store_of):
    findings = diff_findings(store_of(CHATS), store_of(CHATS, chat_template="plain", train_on="all"))
    assert findings["records"] == counts(changed=20)


def test_lines_pair_nothing_once_they_have_moved_or_where_prompts_would_have_survived(store_of):
    rows = [chat(f"is it {number}?", "yes") for number in range(12)]
    old = store_of(rows[:6])
    assert diff_findings(old, store_of(rows[6:], max_length=90))["records"] == counts(added=6, removed=6)

    findings = diff_findings(old, store_of(rows[1:6], chat_template="plain"))
    assert findings["records"] == counts(added=5, removed=6)
    assert set(map(tuple, reasons(findings).values())) == {("not_in_input", "unrecognized")}

    findings = diff_findings(old, store_of(rows[:6], chat_template="plain"))
    assert findings["records"] == counts(changed=6)
    assert "6 are paired only by their lines" in findings["notes"][0]


def test_a_document_is_known_by_its_start_or_by_its_end(store_of):
    texts = [f"{word} " * 30 for word in ("bread", "gardens", "music")]
    edited = [texts[2] + "The end.", "A title. " + texts[1]]
    findings = diff_findings(*(store_of([{"text": text} for text in rows], max_length=256) for rows in (texts, edited)))
    assert findings["records"] == counts(removed=1, changed=2)
    assert old_and_new_lines(findings) == [(3, 1), (2, 2)]


def test_the_order_of_a_tree_s_replies_changes_nothing(store_of):
    def reversed_replies(message):
        return message | {"replies": [reversed_replies(reply) for reply in message["replies"][::-1]]}

    dice = random.Random(0)
    trees = [random_tree(dice) for _ in range(20)]
    for train_on in ("assistant", "all"):
        old = store_of([{"prompt": tree} for tree in trees], max_length=256, train_on=train_on)
        new = store_of([{"prompt": reversed_replies(tree)} for tree in trees], max_length=256, train_on=train_on)
        assert diff_findings(old, new)["records"] == counts(same=20)


def test_edits_far_apart_are_each_shown(store_of):
    paragraphs = [f"{number} " + "the river " * 200 for number in range(5)]
    edited = ["bread " + paragraphs[0], paragraphs[1], "music " * 700, *paragraphs[2:4], paragraphs[4] + "gardens"]
    stores = [store_of([chat("q", "\n".join(lines))], max_length=8192) for lines in (paragraphs, edited)]
    differences = diff_findings(*stores)["examples"]["changed"][0]["differences"]
    assert [text_of(difference["new"]["text"]).split()[0] for difference in differences] == [
        "bread",
        "music",
        "gardens",
    ]


def test_a_renamed_source_is_compared_with_what_it_was(prepared):
    old = prepared(write_jsonl(Path("v1.jsonl"), CHATS), out="old")
    new = prepared({"path": write_jsonl(Path("v2.jsonl"), CHATS[:19]), "system": "Be brief."}, out="new")
    findings = diff_findings(old, new)
    assert [(setting["key"], setting["new"]) for setting in findings["settings"]] == [
        ("path", "v2.jsonl"),
        ("system", "Be brief."),
    ]
    [source] = findings["sources"]
    assert (source["old"]["name"], source["records"]) == ("v1.jsonl", counts(removed=1, changed=19))
    assert reasons(findings) == {20: ["not_in_input"]}


@pytest.mark.parametrize("file", ["rejects.jsonl", "tokenizer-*/chat_template.jinja"])
def test_a_damaged_file_is_named(store_of, raysft, file):
    old = store_of(CHATS)
    new = store_of(CHATS[1:])
    [path] = Path(new.path).glob(file)
    path.write_bytes(b"{oops\xff\n")
    done = raysft("diff", old.path, new.path)
    assert done.status == 1
    assert f"{path.name} in {new.path} is missing or has been changed" in done.err


def test_a_record_that_is_now_held_out_has_changed(store_of):
    new = store_of(CHATS, eval_fraction=0.3)
    findings = diff_findings(store_of(CHATS), new)
    assert lines(findings, "changed") == sorted(sample.line for sample in new.samples("eval")) != []
    assert findings["examples"]["changed"][0]["summary"] == ["it went from train to eval"]


def test_a_swapped_pair_has_changed_and_other_mismatches_have_not(store_of):
    pairs = [{"prompt": f"ask {number}", "chosen": f"good {number}", "rejected": "bad"} for number in range(6)]
    swapped = [*pairs[:5], {"prompt": "ask 5", "chosen": "bad", "rejected": "good 5"}]
    findings = diff_findings(store_of(pairs, objective="preference"), store_of(swapped, objective="preference"))
    assert findings["records"] == counts(same=5, changed=1)
    assert findings["examples"]["changed"][0]["summary"] == ["the answers' scores: [0.0, 1.0] → [1.0, 0.0]"]

    rated = [{"prompt": f"ask {number}", "completion": f"say {number}", "label": number < 4} for number in range(8)]
    findings = diff_findings(store_of(rated, objective="binary"), store_of(rated[::-1], objective="binary"))
    assert findings["records"] == counts(same=8)


def test_a_removed_record_gets_the_reject_of_its_own_line_after_lines_have_shifted(store_of):
    old_rows = [*CHATS[:12], TOO_LONG, *CHATS[12:]]
    # Lines 2 and 3 go, so the reject of line 13 comes to stand at line 11, whose record is deleted too.
    new_rows = [
        CHATS[0],
        *CHATS[3:6],
        {"messages": 7},
        *CHATS[7:10],
        CHATS[11],
        TOO_LONG,
        *CHATS[12:19],
        {"messages": 8},
    ]
    findings = diff_findings(store_of(old_rows), store_of(new_rows))
    deleted = ["not_in_input"]
    assert reasons(findings) == {2: deleted, 3: deleted, 7: ["wrong_type"], 11: deleted, 21: ["wrong_type"]}
    assert findings["examples"]["removed"][2]["why"].startswith(
        "its line is rejected as wrong_type, now at data.jsonl:5"
    )


def test_a_removed_record_names_the_step_that_left_it_out(store_of):
    rows = [row | {"rank": number} for number, row in enumerate(CHATS)]
    old = store_of(rows, source={"ignore_keys": ["rank"]})
    new = store_of(rows, source={"ignore_keys": ["rank"], "where": "rank not in (0, 7, 19)"})
    assert reasons(diff_findings(old, new)) == {1: ["filtered"], 8: ["filtered"], 20: ["filtered"]}

    rows = [*CHATS[:5], CHATS[1], *CHATS[5:]]
    assert reasons(diff_findings(store_of(rows), store_of(rows, dedup=True))) == {6: ["duplicate"]}


def test_every_possible_reason_is_given_where_the_stores_do_not_tell(store_of):
    new_rows = [*CHATS[:3], {"messages": 7}, *CHATS[5:]]
    either = ["not_in_input", "wrong_type"]
    assert reasons(diff_findings(store_of(CHATS), store_of(new_rows))) == {4: either, 5: either}

    rows = [row | {"rank": number} for number, row in enumerate(CHATS)]
    old = store_of(rows, source={"where": "rank > 5"})
    findings = diff_findings(old, store_of(rows, source={"where": "rank < 17", "take": 15}))
    assert {"filtered", "not_taken"} <= set(reasons(findings)[20])


def test_sources_have_their_counts_and_their_shares_as_trained(prepared):
    first = write_jsonl(Path("a.jsonl"), CHATS)
    second = write_jsonl(Path("b.jsonl"), CHATS[:2])
    third = write_jsonl(Path("c.jsonl"), [chat("bread?", "gardens")])
    new = prepared(first, f"{third}:1", out="new")
    findings = diff_findings(prepared(second, first, out="old"), new)
    sources = {source["name"]: source for source in findings["sources"]}
    assert [source["records"] for source in sources.values()] == [counts(removed=2), counts(same=20), counts(added=1)]
    assert (sources["b.jsonl"]["new"], sources["c.jsonl"]["old"]) == (None, None)
    assert reasons(findings) == {1: ["source_removed"], 2: ["source_removed"]}
    assert sources["c.jsonl"]["new"]["times_seen"] == pytest.approx(new.counts["packs"] / 2, abs=0.5)
    assert sources["a.jsonl"]["new"]["trained_tokens"] == new.counts["sources"]["a.jsonl"]["trained_tokens"]
    assert "each source without one gets weight 1" in findings["notes"][0]


def test_a_note_says_when_the_counts_are_not_of_single_records(store_of):
    documents = [{"text": f"the river {number}"} for number in range(30)]
    store = store_of(documents, concat_docs=True)
    findings = diff_findings(store, store)
    assert findings["records"] == counts(same=store.counts["samples"])
    assert f"30 records count as {store.counts['samples']}. `concat_docs`" in findings["notes"][0]


def contents(store):
    """The slow twin: how often each record's content is in a store, from its samples as objects."""
    by_record = defaultdict(Counter)
    for side in ("train", "eval"):
        for sample in store.samples(side):
            content = by_record[side, sample.source, sample.line]
            ids = tuple(sample.ids.tolist())
            content[side, ids] += 1
            content.update((ids[: index + 1], weight) for index, weight in enumerate(sample.weights()) if weight)
    return Counter(frozenset(content.items()) for content in by_record.values())


def assert_agrees_with_the_slow_twin(old, new):
    records = diff_findings(old, new)["records"]
    assert records["same"] == (contents(old) & contents(new)).total()
    assert records["same"] + records["changed"] + records["removed"] == contents(old).total()
    assert records["same"] + records["changed"] + records["added"] == contents(new).total()
    return records


def random_tree(dice, depth=0):
    message = {"role": ("prompter", "assistant")[depth % 2], "text": " ".join(dice.choices("abcdef", k=3))}
    reply_count = dice.randint(1 - depth % 2, 2) if depth < 5 else 0
    return message | {"replies": [random_tree(dice, depth + 1) for _ in range(reply_count)]}


@pytest.mark.parametrize("seed", range(6))
def test_random_edits_agree_with_the_slow_twin_across_buckets_portions_and_shards(store_of, monkeypatch, seed):
    monkeypatch.setattr(buckets, "_BUCKET_ROWS", 16)
    monkeypatch.setattr(hashes, "_PORTION_TOKENS", 150)
    monkeypatch.setattr(sharding, "_SHARD_TOKENS", 300)  # so that records go on in the next shard
    dice = random.Random(seed)
    pool = [{"prompt": random_tree(dice)} for _ in range(30)]
    old = store_of(dice.choices(pool, k=40), max_length=128, layout="flat")
    assert len(old.shards()) > 5
    new = store_of(dice.choices(pool, k=40), max_length=128, layout="tree", eval_fraction=dice.choice((0, 0.2)))
    assert assert_agrees_with_the_slow_twin(old, new)["same"] > 5


def test_a_number_that_reaches_the_batch_is_content(store_of):
    rows = [{"text": f"step {number}", "reward": 1, "I-sample": 1, "I-all": 2} for number in range(4)]
    findings = diff_findings(store_of(rows), store_of([*rows[:2], rows[2] | {"I-all": 3}, rows[3]]))
    assert findings["records"] == counts(same=3, changed=1)
    assert lines(findings, "changed") == [3]
    assert "'I-all': 3.0" in findings["examples"]["changed"][0]["summary"][0]


def test_the_command_prints_text_or_json_and_checks_the_name_of_the_page(store_of, raysft):
    old = store_of(CHATS).path
    new = store_of([*CHATS[1:19], chat("question 19", "a \x1b[2J ⟦reply")]).path
    done = raysft("diff", old, new)
    assert done.status == 0
    assert "records  18 same, 0 added, 1 removed, 1 changed; 18 of the same only moved" in done.out
    assert "removed  data.jsonl:1: it is no longer in the input" in done.out
    assert "changed  data.jsonl:19, was data.jsonl:20" in done.out
    assert "⟦a \\x1b[2J \\u27e6reply" in done.out
    assert json.loads(raysft("diff", old, new, "--json").out)["records"] == counts(same=18, removed=1, changed=1)

    before = Path("data.jsonl").read_bytes()
    assert raysft("diff", old, new, "--to", "data.jsonl").status == 2
    assert Path("data.jsonl").read_bytes() == before
    missing = raysft("diff", old, "nowhere")
    assert (missing.status, "not a finished store" in missing.err) == (1, True)
