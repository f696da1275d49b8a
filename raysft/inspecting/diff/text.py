"""Put the findings of `raysft diff` into words. They are the JSON that `findings.py` builds.

The page uses the public functions too, so that it says the same.
"""

import json
from collections.abc import Iterator
from typing import Any

from raysft.console import counted
from raysft.inspecting.labels import BLANK_LINE, LabelledLine, indented
from raysft.inspecting.lines import file_line_text
from raysft.inspecting.masks import ShownText
from raysft.inspecting.terminal import Terminal

_MOST_TEMPLATE_LINES = 40
_FIGURES = (
    ("records", "records", ","),
    ("trained_tokens", "trained tokens", ","),
    ("share", "share", ".1%"),
    ("times_seen", "times seen", ",.2f"),
)


def show_diff(terminal: Terminal, findings: dict[str, Any]) -> None:
    for line in _overview_lines(findings):
        terminal.line(str(line))
    for kind, examples in findings["examples"].items():
        if examples:
            terminal.write()
        for example in examples:
            terminal.heading(str(LabelledLine(kind, example_title(example))))
            _show_example(terminal, example)
        not_shown = findings["records"][kind] - len(examples)
        if not_shown:
            terminal.line(str(indented(f"and {not_shown:,} more")))
    for line in _closing_lines(findings):
        terminal.line(str(line))


def _overview_lines(findings: dict[str, Any]) -> Iterator[LabelledLine]:
    for label in ("old", "new"):
        store = findings[label]
        size = f"{counted(store['records'], 'record')}, {counted(store['trained_tokens'], 'trained token')}"
        yield LabelledLine(label, f"{store['path']}: {size}")
    for setting in findings["settings"]:
        yield LabelledLine("setting", setting_text(setting))
    for setting in findings["tokenizer"]:
        yield LabelledLine("setting", f"tokenizer: {setting_text(setting)}")
    for line in findings["template"][:_MOST_TEMPLATE_LINES]:
        yield LabelledLine("template", line)
    if len(findings["template"]) > _MOST_TEMPLATE_LINES:
        yield indented(f"and {len(findings['template']) - _MOST_TEMPLATE_LINES:,} more lines, which --to shows")
    sameness = sameness_text(findings)
    if sameness:
        yield LabelledLine("setting", sameness)

    yield BLANK_LINE
    for source in findings["sources"]:
        yield LabelledLine("source", f"{source['name']}: {source_title(source)}")
        yield indented(figures_text(source))
        if left_out_text(source):
            yield indented(left_out_text(source))


def _closing_lines(findings: dict[str, Any]) -> Iterator[LabelledLine]:
    """The counts are last, so that they stay on the screen."""
    yield BLANK_LINE
    moved = f"; {findings['moved']:,} of the same only moved" if findings["moved"] else ""
    yield LabelledLine("records", ", ".join(f"{count:,} {kind}" for kind, count in findings["records"].items()) + moved)
    for note in findings["notes"]:
        yield LabelledLine("note", note)


def _show_example(terminal: Terminal, example: dict[str, Any]) -> None:
    if "text" in example:
        terminal.excerpt(_shown(example["text"]), f"{indented('│')} ")
    for difference in example.get("differences", ()):
        terminal.line(str(indented(difference_title(difference))))
        for sign, excerpt in (("-", difference["old"]), ("+", difference["new"])):
            terminal.excerpt(_shown(excerpt["before"] + excerpt["text"] + excerpt["after"]), f"{indented(sign)} ")


def _shown(pieces: list[dict[str, Any]]) -> list[ShownText]:
    return [ShownText(**piece) for piece in pieces]


def setting_text(setting: dict[str, Any]) -> str:
    name = setting["key"]
    if setting["source"]:
        name += f" of {setting['source']}"
    old, new = (json.dumps(setting[store], ensure_ascii=False) for store in ("old", "new"))
    return f"{name}: {old} → {new}"


def sameness_text(findings: dict[str, Any]) -> str:
    """Return a sentence on which of the settings, the tokenizer and the template are the same, if any is."""
    parts = [part for part in ("settings", "tokenizer", "template") if not findings[part]]
    if not parts:
        return ""
    return f"No change in the {' or the '.join(parts)}."


def source_title(source: dict[str, Any]) -> str:
    parts = [f"{count:,} {kind}" for kind, count in source["records"].items() if count]
    if not source["old"]:
        parts.insert(0, "only in the new store")
    elif not source["new"]:
        parts.insert(0, "only in the old store")
    elif source["old"]["name"] != source["name"]:
        parts.insert(0, f"was {source['old']['name']}")
    return ", ".join(parts)


def figures_text(source: dict[str, Any]) -> str:
    parts = []
    for key, words, form in _FIGURES:
        values = [format(source[store][key], form) for store in ("old", "new") if source[store]]
        parts.append(f"{words} {' → '.join(dict.fromkeys(values))}")
    return "; ".join(parts)


def left_out_text(source: dict[str, Any]) -> str:
    """Return the reasons for which more or fewer of a source's records are left out now, if there are any."""
    if not source["old"] or not source["new"]:
        return ""
    old = source["old"]["left_out"]
    new = source["new"]["left_out"]
    changed = [reason for reason in old | new if old.get(reason) != new.get(reason)]
    return "; ".join(f"left out as {reason} {old.get(reason, 0):,} → {new.get(reason, 0):,}" for reason in changed)


def example_title(example: dict[str, Any]) -> str:
    title = file_line_text(example)
    if "old" in example and file_line_text(example["old"]) != title:
        title += f", was {file_line_text(example['old'])}"
    if "why" in example:
        title += f": {example['why']}"
    if example.get("summary"):
        title += f": {'; '.join(example['summary'])}"
    return title


def difference_title(difference: dict[str, Any]) -> str:
    old = difference["old"]
    new = difference["new"]
    old_count = old["end"] - old["start"]
    if difference["kind"] == "mask":
        return f"at token {new['start']:,}, the mask differs for {counted(old_count, 'token')}"
    title = f"at token {new['start']:,}, {counted(old_count, 'token')} became {new['end'] - new['start']:,}"
    if [piece["text"] for piece in old["text"]] == [piece["text"] for piece in new["text"]]:
        title += f" that read the same: ids {old['ids']} → {new['ids']}"
    return title
