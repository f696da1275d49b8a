"""Masks by shortcuts, each taken only where it has been shown to give what the definition gives.

A shortcut finds a turn by the header that opens it. It is tried against the definition on a made-up chat of the same
shape, once for each shape, and is not used on text that the template could react to. Nothing here depends on which
records came before, so every worker decides alike.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from raysft.errors import Reject
from raysft.reading.decode import from_json, to_json
from raysft.rendering.jinja import probes
from raysft.rendering.jinja.definition import RenderedTurn, check_target, define_turn, draft_everything, draft_turns
from raysft.rendering.jinja.pieces import TemplateRounds
from raysft.rendering.jinja.stencils import Stencils
from raysft.rendering.jinja.template import Template
from raysft.rendering.renderer import Branch, Outcome, Unsure
from raysft.tokenizing.specials import Finder
from raysft.tokenizing.tokenizer import Draft

_LEFT_OUT = {"system": "system_dropped", "tool": "results_dropped"}


@dataclass(frozen=True)
class Shortcut:
    """What a template does with chats of one shape."""

    way: Literal["one_render", "render_per_turn", "definition"] = "definition"
    header: str = ""
    """The text that stands right before each target."""
    unused_prompt: str = ""
    """The end of the generation prompt, where turns do not begin with it."""
    notes: tuple[str, ...] = ()


class TemplateDrafter:
    def __init__(self, template: Template, train_all: bool = False, fast: bool = True) -> None:
        self.template, self._train_all, self._fast = template, train_all, fast
        self.shortcut = lru_cache(maxsize=20_000)(self._learn)
        self._opening = lru_cache(maxsize=100)(self._learn_opening)
        source = template.jinja.source
        self._triggers = Finder(
            [*template.jinja.literals.searched, *template.marker.findall(source), template.ending.stop]
        )
        usable = fast and not train_all
        self.stencils = Stencils(template.jinja.literals, self._triggers, template.ending.stop) if usable else None

    def _survey(self, branch: Branch) -> tuple[Shortcut, bool, bool]:
        """The shortcut for the branch's shape, whether the branch can take it, and whether the shape was condensed."""
        letters, regular, edged, find = [], True, False, self._triggers.find
        for message in branch.messages:
            content = message.content
            if message.extra and not probes.KEYS.issuperset(message.extra):
                regular = False
            if message.role != "assistant":
                if message.structured:
                    regular = False
                letters.append(probes.LETTERS.get(message.role, "o"))
            elif content and not (message.reasoning or message.tool_calls):
                letters.append(probes.ANSWER)
            else:
                letters.append(probes.assistant_letter(message))
                if message.reasoning:
                    edged |= message.reasoning.strip() != message.reasoning
                    regular &= not message.reasoning.isspace()
                if find(f"{message.reasoning}{message.tool_calls}"):
                    regular = False
                if not content:
                    continue
            stripped = content.strip()
            if len(stripped) != len(content):
                edged = True
            if not stripped or find(content):
                regular = False
        shape = "".join(letters)
        short = probes.condensed(shape)
        variables = to_json(branch.variables) if branch.variables else b"null"
        shortcut = self.shortcut(short, bool(branch.tools), variables, edged)
        return shortcut, self._fast and regular and shortcut.way != "definition" and "o" not in shape, short != shape

    def rounds(self, branch: Branch, may_fit: bool) -> TemplateRounds:
        if not self.stencils:
            raise Unsure
        shortcut, usable, _ = self._survey(branch)
        if may_fit and usable and shortcut.way == "one_render":
            raise Unsure
        return TemplateRounds(self.template, branch, self._triggers, self.stencils, shortcut.notes)

    def drafts(self, branch: Branch, outcome: Outcome) -> list[Draft]:
        shortcut, usable, condensed = self._survey(branch)
        outcome.notes += shortcut.notes
        if self._train_all:
            return draft_everything(self.template, branch, outcome)
        if usable:
            notes, dropped = len(outcome.notes), len(outcome.dropped)
            try:
                drafts = self._take(shortcut, branch, outcome)
                if condensed and shortcut.way == "one_render":
                    self._spot_check(branch, drafts[0])
                return drafts
            except Unsure:
                del outcome.notes[notes:], outcome.dropped[dropped:]
        return draft_turns(self.template, branch, outcome)

    def by_definition(self, branch: Branch, outcome: Outcome) -> list[Draft]:
        outcome.notes += self._survey(branch)[0].notes
        return draft_turns(self.template, branch, outcome)

    def _take(self, shortcut: Shortcut, branch: Branch, outcome: Outcome) -> list[Draft]:
        if shortcut.unused_prompt:
            # Where the two part depends on how the answer begins.
            for message in branch.messages:
                first = message.content[:1] if message.role == "assistant" else ""
                if first.isspace() or (first and shortcut.unused_prompt.lstrip().startswith(first)):
                    raise Unsure
        if shortcut.way == "one_render":
            return [self._one_render(shortcut, branch, outcome)]
        template, views = self.template, self.template.dialect.views(branch.messages)
        header, seen = shortcut.header, [0]
        for message in branch.messages:
            seen.append(seen[-1] + (message.role == "assistant"))

        def turn_of(template: Template, branch: Branch, at: int) -> RenderedTurn:
            text = template.jinja.render(views[: at + 1], branch.tools, branch.variables)
            if text.count(header) != seen[at + 1]:
                raise Unsure
            start = text.rfind(header) + len(header)
            text, end = template.close(text, bool(branch.messages[at].tool_calls))
            return RenderedTurn(text, [(start, end)], text[start:end], bool(shortcut.unused_prompt))

        return draft_turns(template, branch, outcome, turn_of)

    def _one_render(self, shortcut: Shortcut, branch: Branch, outcome: Outcome) -> Draft:
        template, header, stop = self.template, shortcut.header, self.template.ending.stop
        text, last_end = template.close(template.render(branch), bool(branch.messages[-1].tool_calls))
        targets, turns, end, headers = [], [], 0, text.count(header)
        for at, message in enumerate(branch.messages):
            if message.role != "assistant":
                continue
            headers -= 1
            start = text.find(header, max(0, end - len(stop))) + len(header)
            end = text.find(stop, start) + len(stop)
            if start < len(header) or end < len(stop):
                raise Unsure
            if weight := branch.weights[at]:
                if message.tool_calls or message.reasoning or not text.startswith(message.content, start):
                    try:
                        check_target(template, message, text[start:end], outcome.notes)
                    except Reject:
                        raise Unsure from None
                targets.append((start, end, weight))
                turns.append(at)
        if headers or end != last_end:  # a message's text holds a header, and the turns may be out of step
            raise Unsure
        if shortcut.unused_prompt:
            outcome.notes += ["prompt_not_prefix"] * len(turns)
        return Draft(text, targets, turns, branch.escaped)

    def _spot_check(self, branch: Branch, draft: Draft) -> None:
        """A long chat was learned from a shorter one, so one of its later turns is also put to the definition."""
        index = max(0, len(draft.turns) - 2)
        start, end, _ = draft.targets[index]
        turn = define_turn(self.template, branch, draft.turns[index])
        if turn.targets != [(start, end)] or not draft.text.startswith(turn.text[:end]):
            raise Unsure

    def _learn_opening(self, tools: bool, variables: bytes) -> tuple[str, str]:
        template = self.template
        chat = template.sample_chat("u" + probes.ANSWER, tools, from_json(variables))
        at = len(chat.messages) - 1
        turn, context = define_turn(template, chat, at), template.render(chat, at, prompt=True)
        if not turn.targets:
            return "", ""
        start, history = turn.targets[0][0], template.render(chat, at)
        header = turn.text[len(history) : start] if turn.text.startswith(history) else ""
        if not template.marker.search(header):
            header = turn.text[:start].rpartition(chat.messages[at - 1].content)[2]
        return header, context[start:]

    def _learn(self, shape: str, tools: bool, variables: bytes, edged: bool) -> Shortcut:
        if edged:  # trimming may differ between a turn and the same turn as history
            shortcut = self.shortcut(shape, tools, variables, False)
            chat = probes.probe(shape, tools, from_json(variables), "\n \t")
            return shortcut if self._agrees(shortcut, chat) else Shortcut(notes=shortcut.notes)
        chat = probes.probe(shape, tools, from_json(variables))
        notes: tuple[str, ...] = ()
        with suppress(Reject):
            text = self.template.render(chat)
            # A template may hide old results on purpose, so a role is lost only when all its messages are.
            for role, note in _LEFT_OUT.items():
                if (texts := [one.content for one in chat.messages if one.role == role]) and not any(
                    content in text for content in texts
                ):
                    notes += (note,)
            if tools and "Probe parameter" not in text and "Probe description" not in text:
                notes += ("tools_dropped",)
            header, unused = self._opening(tools, variables)
            if self._fast and not self._train_all and header and self.template.ending.stop:
                for way in ("one_render", "render_per_turn"):
                    if self._agrees(shortcut := Shortcut(way, header, unused, notes), chat):
                        return shortcut
        return Shortcut(notes=notes)

    def _agrees(self, shortcut: Shortcut, chat: Branch) -> bool:
        if shortcut.way == "definition":
            return True
        chat.weights[0] = 0.0
        expected, found = Outcome(), Outcome()
        try:
            same = draft_turns(self.template, chat, expected) == self._take(shortcut, chat, found)
        except (Reject, Unsure):
            return False
        return same and sorted(expected.notes) == sorted(found.notes) and expected.dropped == found.dropped
