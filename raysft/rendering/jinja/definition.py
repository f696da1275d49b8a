"""This is the slow path, and the definition of what is trained. The fast path is checked against it.

A turn's context is the template applied to the messages before it, with the generation prompt. Its target is what the
template adds for the turn, up to and including the end-of-turn token. An empty think block that the server supplies
when thinking is off is context. If the template has generation marks, only what they cover of the target is trained.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from raysft.errors import Reject, Skip
from raysft.rendering.branch import Branch
from raysft.rendering.jinja.template import Template
from raysft.rendering.outcome import Outcome
from raysft.rendering.renderer import unverified
from raysft.tokenizing.specials import MARK_CLOSE, MARK_OPEN
from raysft.tokenizing.tokenizer import Draft, common_prefix_length
from raysft.types import Message

_OTHER_CONTENT = "\u2603stand-in"
"""To locate a message in a rendering, it is rendered again with this content, and the two texts are compared."""
_MAX_MARKER_CHARACTERS = 64
_HISTORY_TAIL_CHARACTERS = 200
_ANCHOR_CHARACTERS = 20

_Span = tuple[int, int]
"""A span is the start and the end of a part of a text."""


class RenderedTurn(NamedTuple):
    text: str
    """The context, the turn, and whatever the template writes after it."""
    targets: list[_Span]
    """There is one target, unless the template's generation marks pick several or none."""
    added_text: str
    """All that the template adds for the turn, whatever its generation marks pick."""
    departs_from_prompt: bool = False
    """Whether the turn opens in another way than the generation prompt does."""


def define_turn(template: Template, branch: Branch, position: int) -> RenderedTurn:
    """Render the assistant turn at this position after its context, and find its target."""
    context = template.render(branch, position, add_prompt=True)
    rendering = template.render(branch, position + 1)
    if rendering.startswith(context):
        text = rendering
        start = len(context)
    else:
        text = _with_history_of_context(template, branch, position, context, rendering)
        start = _first_difference(template, context, text)
    departs_from_prompt = start < len(context)

    if template.empty_thought:
        answer_start = template.empty_thought.skip(text, start)
        if answer_start != start:  # The turn opens as the generation prompt does when thinking is off.
            departs_from_prompt = False
            start = answer_start

    history_shift = len(text) - len(rendering)
    text, end = template.close_turn(text, has_calls=bool(branch.messages[position].tool_calls))
    if end <= start:
        return RenderedTurn(text, targets=[], added_text="")
    targets = [(start, end)]
    if template.jinja.has_generation_marks:
        marks = _generation_marks(template, branch, position, rendering)
        targets = _shift_and_clip(marks, history_shift, start, end)
        if targets and template.ending.borrowed:
            # No mark can cover a borrowed ending, so a mark that reaches the end of the rendering is extended over it.
            last_start, last_end = targets[-1]
            if last_end >= len(rendering) + history_shift:
                targets[-1] = (last_start, end)
    return RenderedTurn(text, targets, text[start:end], departs_from_prompt)


def _with_history_of_context(template: Template, branch: Branch, position: int, context: str, rendering: str) -> str:
    """Return the rendering of a turn, with the history as its context has it.

    Adding a turn may change how the template writes the history. The model is shown the context, so that is kept.
    """
    history = context[: _first_difference(template, context, template.render_history(branch, position))]
    if rendering.startswith(history):
        return rendering
    return history + rendering[_find_turn_start(template, branch, position, history, rendering) :]


def _first_difference(template: Template, text: str, other_text: str) -> int:
    """Return where two texts first differ. If that is inside a marker, return where the marker starts."""
    difference = common_prefix_length(text, other_text)
    search_start = max(0, difference - _MAX_MARKER_CHARACTERS)
    search_end = difference + _MAX_MARKER_CHARACTERS
    for searched in (text, other_text):
        for marker in template.marker_pattern.finditer(searched, search_start, search_end):
            if marker.start() < difference < marker.end():
                return marker.start()
    return difference


def _find_turn_start(template: Template, branch: Branch, position: int, history: str, rendering: str) -> int:
    """Return where the history ends in a rendering that has rewritten it. Its last characters serve as an anchor."""
    content_start = _find_content_start(template, branch, position, position + 1, rendering)
    tail = history[-_HISTORY_TAIL_CHARACTERS:]
    markers = list(template.marker_pattern.finditer(tail))
    anchor = tail[markers[-1].start() :] if markers else tail[-_ANCHOR_CHARACTERS:]
    anchor_start = rendering.rfind(anchor, 0, content_start)
    turn_start = anchor_start + len(anchor)
    if anchor_start < 0 or not _is_after_previous_message(template, branch, position, history, rendering, turn_start):
        raise unverified(f"the template rewrites the history when message {branch.numbers[position] + 1} is added")
    return turn_start


def _find_content_start(template: Template, branch: Branch, position: int, count: int, rendering: str) -> int:
    """Return the first offset at which a rendering of `count` messages depends on the message at `position`."""
    messages = branch.messages[:count]
    messages[position] = replace(messages[position], content=_OTHER_CONTENT, reasoning=None, tool_calls=None)
    return common_prefix_length(rendering, template.render(replace(branch, messages=messages)))


def _is_after_previous_message(
    template: Template, branch: Branch, position: int, history: str, rendering: str, offset: int
) -> bool:
    """Return whether the message before `position` is written before this offset, or is not written at all."""
    previous = branch.messages[position - 1]
    last_words = previous.content.strip()[-_ANCHOR_CHARACTERS:]
    if last_words and last_words in history:
        return last_words in rendering[:offset]
    # The message is empty, or the template changes its text. So it is located by writing another text in its place.
    messages = [*branch.messages[: position - 1], replace(previous, content=_OTHER_CONTENT), branch.messages[position]]
    other_rendering = template.render(replace(branch, messages=messages))
    return other_rendering == rendering or common_prefix_length(rendering, other_rendering) <= offset


def _generation_marks(template: Template, branch: Branch, position: int, rendering: str) -> list[_Span]:
    """Return the spans of a turn's rendering that `{% generation %}` blocks wrote. Blocks that touch are joined."""
    views = template.dialect.views(branch.messages[: position + 1], branch.images)
    marked_text = template.jinja.render_with_marks(views, branch.tools, branch.variables)
    plain_text, *blocks = marked_text.split(MARK_OPEN)
    spans: list[_Span] = []
    previous_end = None
    for block in blocks:
        inside, _, after = block.partition(MARK_CLOSE)
        start = len(plain_text)
        end = start + len(inside)
        if start == previous_end:
            start, _ = spans.pop()
        spans.append((start, end))
        previous_end = end
        plain_text += inside + after
    if plain_text != rendering:
        raise unverified("the template's generation marks cannot be traced through it")
    return spans


def _shift_and_clip(spans: list[_Span], shift: int, start: int, end: int) -> list[_Span]:
    """Move the spans by `shift`, and return the parts of them that then lie between `start` and `end`."""
    clipped = []
    for span_start, span_end in spans:
        clipped_start = max(start, span_start + shift)
        clipped_end = min(end, span_end + shift)
        if clipped_start < clipped_end:
            clipped.append((clipped_start, clipped_end))
    return clipped


def draft_turns(
    template: Template,
    branch: Branch,
    outcome: Outcome,
    render_turn: Callable[[Template, Branch, int], RenderedTurn] = define_turn,
) -> list[Draft]:
    """Return the drafts that train a branch's assistant turns.

    A turn joins the draft before it if that leaves the earlier turns' contexts and targets as they were.
    """
    drafts: list[Draft] = []
    for position, weight in enumerate(branch.weights):
        if not weight:
            continue
        message = branch.messages[position]
        turn = render_turn(template, branch, position)
        try:
            _check_turn_is_written(template, message, turn.added_text, outcome.notes)
            if not turn.targets:
                raise Skip("no_target", "the template's generation marks cover none of it. Mend the template.")
        except Skip as skip:
            outcome.drop(branch, position, skip)
            continue
        if template.jinja.has_generation_marks and _has_unmarked_part(message, turn):
            outcome.notes.append("outside_marks")
        if turn.departs_from_prompt:
            outcome.notes.append("prompt_not_prefix")

        targets = [(start, end, weight) for start, end in turn.targets]
        draft = Draft(turn.text, targets, turns=[position] * len(targets), escaped=branch.escaped)
        if drafts and _continues(drafts[-1], draft):
            previous = drafts.pop()
            draft.targets = previous.targets + draft.targets
            draft.turns = previous.turns + draft.turns
        drafts.append(draft)
    return drafts


def _continues(earlier: Draft, later: Draft) -> bool:
    """Return whether the later draft's context starts with the earlier draft, up to the end of its last target."""
    _, earlier_end, _ = earlier.targets[-1]
    later_start, _, _ = later.targets[0]
    return later_start >= earlier_end and later.text.startswith(earlier.text[:earlier_end])


def _check_turn_is_written(template: Template, turn: Message, text: str, notes: list[str]) -> None:
    """Make sure that a text holds all of an assistant turn.

    Raise Reject if a plain answer is missing, and Skip if a call is missing or nothing is left. Note lesser losses.
    """
    content = turn.content.strip()
    is_content_missing = False
    if content not in text:
        # A template may take the content apart at its markers, to lay reasoning out in its own way, or to drop it.
        *thoughts, answer = [part.strip() for part in template.marker_pattern.split(content)]
        is_content_missing = answer not in text
        if not is_content_missing and any(thought not in text for thought in thoughts):
            notes.append("reasoning_dropped")

    reasoning = (turn.reasoning or "").strip()
    if turn.tool_calls:
        # The content and the reasoning may mention a tool's name, which is no call.
        text_of_calls = text.replace(content, "", 1).replace(reasoning, "", 1)
        names = [call["function"]["name"] for call in turn.tool_calls]
        if any(text_of_calls.count(name) < names.count(name) for name in names):
            raise Skip(
                "tool_call_dropped",
                "the chat template does not write this turn's tool calls. Use a --chat-template that does, "
                "such as Qwen3's.",
            )
        if is_content_missing:
            notes.append("content_dropped")
    elif is_content_missing:
        raise unverified("the template does not write an assistant turn's text as it is given")

    if reasoning not in text:
        if not content and not turn.tool_calls:
            raise Skip("empty_turn", "it holds only reasoning, which the template drops. Set `reasoning: inline`.")
        notes.append("reasoning_dropped")


def _has_unmarked_part(message: Message, turn: RenderedTurn) -> bool:
    """Return whether the template writes the content, the reasoning or a call outside its generation marks."""
    marked_text = "".join([turn.text[start:end] for start, end in turn.targets])
    parts = [message.content, message.reasoning or ""]
    parts += [call["function"]["name"] for call in message.tool_calls or ()]
    return any(part in turn.added_text and part not in marked_text for part in map(str.strip, parts))


def draft_everything(template: Template, branch: Branch, outcome: Outcome) -> list[Draft]:
    """Draft a branch for `train_on: all`. Each message is trained with its markers, at its own weight."""
    text = template.render(branch)
    unasked_prompt = _unasked_prompt_after_last_turn(template, branch, text)
    text = text.removesuffix(unasked_prompt)

    weights = list(branch.weights)
    for position, message in enumerate(branch.messages):
        if weights[position] and message.role == "assistant":
            try:
                _check_turn_is_written(template, message, text, outcome.notes)
            except Skip as skip:
                outcome.drop(branch, position, skip)
                weights[position] = 0.0

    def message_start(position: int) -> int:
        if position == 0:
            return 0
        if position == len(weights):
            return len(text)
        history = template.render(branch, position).removesuffix(unasked_prompt)
        if text.startswith(history):
            return len(history)
        return _find_content_start(template, branch, position, len(weights), text)

    draft = Draft(text, targets=[], turns=[], escaped=branch.escaped)
    for first, after_last in pairwise(_target_boundaries(branch.messages, weights)):
        if not weights[first]:
            continue
        start = message_start(first)
        end = message_start(after_last)
        if start < end:
            draft.targets.append((start, end, weights[first]))
            draft.turns.append(after_last - 1)
    return [draft] if draft.targets else []


def _unasked_prompt_after_last_turn(template: Template, branch: Branch, rendering: str) -> str:
    """Return the unasked prompt that the template writes after the branch's last assistant turn, or ""."""
    count = len(branch.messages)
    while count and branch.messages[count - 1].role != "assistant":
        count -= 1
    if count == 0:
        return ""
    if count == len(branch.messages):
        return template.unasked_prompt(rendering)
    try:
        return template.unasked_prompt(template.render(branch, count))
    except Reject:
        return ""


def _target_boundaries(messages: list[Message], weights: list[float]) -> list[int]:
    """Return the positions at which a new target must start, and then the number of messages.

    Neighbours of one weight share a target, but a message that is trained only in part needs a target of its own.
    """
    boundaries = [0]
    for position in range(1, len(messages)):
        if weights[position] != weights[position - 1] or messages[position].parts or messages[position - 1].parts:
            boundaries.append(position)
    return [*boundaries, len(messages)]
