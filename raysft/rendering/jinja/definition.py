"""What is trained, by definition: the judge of the fast way.

A turn's context is the template applied to the messages before it, with the generation prompt. Its target is what the
template adds for the turn, up to and including the end-of-turn token. An empty think block that the server supplies
when thinking is off is context.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from raysft.errors import Reject, Skip
from raysft.rendering.branch import Branch
from raysft.rendering.jinja.template import Template
from raysft.rendering.outcome import Outcome
from raysft.rendering.renderer import unverified
from raysft.tokenizing.specials import MARK_CLOSE, MARK_OPEN
from raysft.tokenizing.tokenizer import Draft, shared_length
from raysft.types import Message

_STAND_IN = "\u2603stand-in"


class RenderedTurn(NamedTuple):
    text: str
    """The context, the turn, and whatever the template writes after it."""
    targets: list[tuple[int, int]]
    """One stretch, unless the template's generation marks pick several."""
    added: str
    """All that the template adds for the turn, whatever its marks pick."""
    parted: bool = False
    """The generation prompt is not a prefix of the turn."""


def define_turn(template: Template, branch: Branch, at: int) -> RenderedTurn:
    context = template.render(branch, at, prompt=True)
    text = rendered = template.render(branch, at + 1)
    start = len(context)
    if not text.startswith(context):
        history = context[: _parting(template, context, template.history(branch, at))]
        if not text.startswith(history):
            # Adding the turn changed the history. The model is shown the context, so the turn is set after that.
            text = history + text[_turn_start(template, branch, at, history, text) :]
        start = _parting(template, context, text)
    parted = start < len(context)
    if template.empty_thought:
        answer_start = template.empty_thought.skipped(text, start)
        parted &= answer_start == start  # else it opens as the prompt does when thinking is off
        start = answer_start
    text, end = template.close(text, bool(branch.messages[at].tool_calls))
    if end <= start:
        return RenderedTurn(text, [], "")
    targets = [(start, end)]
    if template.jinja.has_marks:
        shift = len(text) - len(template.close(rendered, bool(branch.messages[at].tool_calls))[0])
        marks = _marks(template, branch, at, rendered)
        targets = [(max(start, first + shift), min(end, last + shift)) for first, last in marks]
        targets = [(first, last) for first, last in targets if first < last]
        if targets and template.ending.borrowed and targets[-1][1] >= len(rendered) + shift:
            targets[-1] = (targets[-1][0], end)
    return RenderedTurn(text, targets, text[start:end], parted)


def _parting(template: Template, one: str, other: str) -> int:
    """Where two texts part, or the start of the marker within which they do."""
    at = shared_length(one, other)
    for text in (one, other):
        for found in template.marker.finditer(text, max(0, at - 64), at + 64):
            if found.start() < at < found.end():
                return found.start()
    return at


def _content_start(template: Template, branch: Branch, at: int, count: int, text: str) -> int:
    """The first place at which `text`, the rendering of `count` messages, depends on the message at `at`."""
    other = replace(branch.messages[at], content=_STAND_IN, reasoning=None, tool_calls=None)
    messages = [*branch.messages[:at], other, *branch.messages[at + 1 : count]]
    return shared_length(text, template.render(replace(branch, messages=messages)))


def _turn_start(template: Template, branch: Branch, at: int, history: str, text: str) -> int:
    """Where in `text` the history ends, found by its last characters, since earlier ones were rewritten."""
    limit = _content_start(template, branch, at, at + 1, text)
    tail = history[-200:]
    closing = list(template.marker.finditer(tail))
    anchor = tail[closing[-1].start() :] if closing else tail[-20:]
    found = text.rfind(anchor, 0, limit)
    if found < 0 or not _follows_previous(template, branch, at, history, text, found + len(anchor)):
        raise unverified(f"the template rewrites the history when message {branch.numbers[at] + 1} is added")
    return found + len(anchor)


def _follows_previous(template: Template, branch: Branch, at: int, history: str, text: str, place: int) -> bool:
    """Whether the message before the one at `at` is written before this place of `text`, if it is written at all."""
    ending = branch.messages[at - 1].content.strip()[-20:]
    if ending and ending in history:
        return ending in text[:place]
    # It is empty, or the template changes it. So it is found by writing another in its place.
    other = replace(branch.messages[at - 1], content=_STAND_IN)
    changed = template.render(replace(branch, messages=[*branch.messages[: at - 1], other, branch.messages[at]]))
    return changed == text or shared_length(text, changed) <= place


def _marks(template: Template, branch: Branch, at: int, rendered: str) -> list[tuple[int, int]]:
    """The stretches of a rendering that `{% generation %}` blocks wrote."""
    marked = template.jinja.render_marked(
        template.dialect.views(branch.messages[: at + 1], branch.images), branch.tools, branch.variables
    )
    plain, *blocks = marked.split(MARK_OPEN)
    marks: list[tuple[int, int]] = []
    for block in blocks:
        inside, _, after = block.partition(MARK_CLOSE)
        start = marks.pop()[0] if marks and marks[-1][1] == len(plain) else len(plain)
        marks.append((start, len(plain) + len(inside)))
        plain += inside + after
    if plain != rendered:
        raise unverified("the template's generation marks cannot be traced through it")
    return marks


def check_target(template: Template, message: Message, target: str, notes: list[str]) -> None:
    """Make sure that a turn's text holds the turn. Raises Skip where a call is missing, and notes lesser losses."""
    content, missing = message.content.strip(), False
    if content not in target:
        # A template may take the content apart at its markers, to lay reasoning out in its own way, or to drop it.
        *thoughts, answer = [piece.strip() for piece in template.marker.split(content)]
        missing = answer not in target
        if not missing and any(thought not in target for thought in thoughts):
            notes.append("reasoning_dropped")
    if message.tool_calls:
        calls = target.replace(content, "", 1).replace((message.reasoning or "").strip(), "", 1)
        names = [call["function"]["name"] for call in message.tool_calls]
        if any(calls.count(name) < names.count(name) for name in names):
            raise Skip(
                "tool_call_dropped",
                "the chat template does not write this turn's tool calls. Use a --chat-template that does, "
                "such as Qwen3's.",
            )
        if missing:
            notes.append("content_dropped")
    elif missing:
        raise unverified("the template does not write an assistant turn's text as it is given")
    if message.reasoning and message.reasoning.strip() not in target:
        if not content and not message.tool_calls:
            raise Skip("empty_turn", "it holds only reasoning, which the template drops. Set `reasoning: inline`.")
        notes.append("reasoning_dropped")


def _has_unmarked(message: Message, added: str, marked: list[str]) -> bool:
    parts = [message.content, message.reasoning or "", *(call["function"]["name"] for call in message.tool_calls or ())]
    return any(part.strip() in added and part.strip() not in "".join(marked) for part in parts)


def draft_turns(
    template: Template,
    branch: Branch,
    outcome: Outcome,
    turn_of: Callable[[Template, Branch, int], RenderedTurn] = define_turn,
) -> list[Draft]:
    """A branch's drafts. A turn shares the next one's sample if that leaves its context and target as they were."""
    drafts: list[Draft] = []
    for at, weight in enumerate(branch.weights):
        if not weight:
            continue
        text, stretches, added, parted = turn_of(template, branch, at)
        try:
            check_target(template, branch.messages[at], added, outcome.notes)
            if not stretches:
                raise Skip("no_target", "the template's generation marks cover none of it. Mend the template.")
        except Skip as skip:
            outcome.drop(branch, at, skip)
            continue
        if template.jinja.has_marks and _has_unmarked(branch.messages[at], added, [text[a:b] for a, b in stretches]):
            outcome.notes.append("outside_marks")
        if parted:
            outcome.notes.append("prompt_not_prefix")
        draft = Draft(text, [(start, end, weight) for start, end in stretches], [at] * len(stretches), branch.escaped)
        if drafts and stretches[0][0] >= (end := drafts[-1].targets[-1][1]) and text.startswith(drafts[-1].text[:end]):
            before = drafts.pop()
            draft.targets, draft.turns = before.targets + draft.targets, before.turns + draft.turns
        drafts.append(draft)
    return drafts


def draft_everything(template: Template, branch: Branch, outcome: Outcome) -> list[Draft]:
    """`train_on: all`: the branch as the template writes it, each message with its markers at its own weight."""
    text, weights = template.render(branch), list(branch.weights)
    answered = max((at + 1 for at, message in enumerate(branch.messages) if message.role == "assistant"), default=0)
    unasked = ""
    with suppress(Reject):
        if answered:
            unasked = template.unasked_prompt(text if answered == len(weights) else template.render(branch, answered))
    text = text.removesuffix(unasked)
    for at, message in enumerate(branch.messages):
        if weights[at] and message.role == "assistant":
            try:
                check_target(template, message, text, outcome.notes)
            except Skip as skip:
                outcome.drop(branch, at, skip)
                weights[at] = 0.0

    def start_of(at: int) -> int:
        if at in (0, len(weights)):
            return len(text) if at else 0
        before = template.render(branch, at).removesuffix(unasked)
        return len(before) if text.startswith(before) else _content_start(template, branch, at, len(weights), text)

    draft, at = Draft(text, [], [], branch.escaped), 0
    # A message that is trained in part needs a target of its own.
    for (weight, _), run in groupby((weight, branch.messages[k].parts and k) for k, weight in enumerate(weights)):
        first, at = at, at + len(list(run))
        if weight and (start := start_of(first)) < (end := start_of(at)):
            draft.targets.append((start, end, weight))
            draft.turns.append(at - 1)
    return [draft] if draft.targets else []
