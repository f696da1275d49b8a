"""A new user's walk from a messy export to a clean store. Each step takes its remedy from the message before it."""

import json
import re
from pathlib import Path

from raysft.store.reader import open_store


def record(question, answer):
    turns = [{"role": "customer", "content": question}, {"role": "agent", "content": answer}]
    return json.dumps({"thread": turns}, ensure_ascii=False)


def messy_lines():
    lines = [record(f"Question {number}: café?", f"Answer {number}.") for number in range(20)]
    lines[2] = lines[2][:-9]
    lines[6] = lines[5]
    lines[8] = record("Tell me all.", "word " * 100)
    lines[10] = record("And then?", None)
    lines[12] += lines[11]
    lines[13] = lines[13].replace('"', "'")
    return lines


def test_the_messages_alone_lead_from_a_messy_file_to_a_clean_run(raysft, tiny_tokenizer, cluster):
    lines = messy_lines()
    keys = ["sources: [export.jsonl]", f"model: {tiny_tokenizer}", "out: store"]
    flags = ["--max-length", "64"]

    def run(command, *more):
        Path("export.jsonl").write_bytes("\n".join(lines).encode("cp1252"))
        Path("recipe.yaml").write_text("\n".join(keys))
        return raysft(command, "--recipe", "recipe.yaml", *flags, *more)

    keys.append(re.search(r"`(encoding: \w+)`", run("validate").out)[1])
    keys.append(re.search(r"`(field_names: .*?)`", run("validate").out)[1])
    keys.append("role_names:\n  " + re.search(r"`role_names: \{(.*?)\}`", run("validate").out)[1])
    keys.append("  " + re.search(r"`role_names: \{(.*?)\}`", run("validate").out)[1])

    failed = run("prepare")
    assert failed.status == 1
    listed = Path(re.search(r"listed in (\S+)\.", failed.err)[1]).read_text().splitlines()
    broken = [entry["line"] for entry in map(json.loads, listed) if entry["kind"] == "rejected"]
    assert broken == [3, 11, 13, 14]
    assert lines[13] in raysft("inspect", "export.jsonl:14", "--recipe", "recipe.yaml").out
    lines = [line for number, line in enumerate(lines, 1) if number not in broken]

    passed = run("validate")
    assert passed.status == 0
    flags = [*re.search(r"(--max-length) (\d+) would lose none", passed.out).groups()]
    flags.append(re.search(r"duplicates?; (--\w+) removes", passed.out)[1])
    assert run("prepare").status == 0
    assert [entry["reason"] for entry in open_store("store").rejects()] == ["duplicate"]
    assert open_store("store").counts["kept"] == 15
