"""What must hold in every case. `python -m tests.differential.judge MINUTES` tries fresh seeds for so long."""

import random
import sys
import time
import traceback

from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from raysft.errors import Reject
from raysft.formats.context import context_of
from raysft.formats.registry import commonest_format
from raysft.formats.row_parser import parse_record
from raysft.preparing.plan import builder_of
from raysft.rendering.branch import Branch
from raysft.rendering.outcome import Outcome
from raysft.samples.length.outline import ChatOutline
from raysft.samples.scored.groups import groups_of
from tests.differential.cases import drawn_case
from tests.differential.rows import TAG
from tests.samples.conformance import VARIABLES, opens_with_empty_thought, served, supplied_when_off

_MOST_DEFINED_MESSAGES = 200
"""The definition's time is quadratic."""
_JUDGED_TARGETS = 6
"""Of one record, against transformers."""


def _plain(samples):
    return sorted(
        (sample.ids.tolist(), sample.targets, sample.score, sample.part and sample.part[:2]) for sample in samples
    )


def check(case):
    """Return the number of targets that were held to transformers' rendering."""
    dice = random.Random(0)
    job = case.job()
    numbers = list(range(len(case.rows)))
    together = case.samples(job, numbers)
    row_format = commonest_format(case.rows)
    judged = sum(
        _check_record(job, row_format, row, together[position], dice) for position, row in enumerate(case.rows)
    )

    shuffled = case.samples(case.job(), dice.sample(numbers, len(numbers)))
    for number in numbers:
        assert _plain(shuffled[number]) == _plain(together[number]), f"row {number} depends on the order"
    for number in dice.sample(numbers, min(3, len(numbers))):
        alone = case.samples(job, [number])
        assert _plain(alone[number]) == _plain(together[number]), f"row {number} depends on its batch"
    return judged


def _check_record(job, row_format, row, samples, dice):
    try:
        chat = parse_record(row, row_format, context_of(job.recipe.sources[0], job.recipe))
    except Reject:
        assert not samples
        return 0
    builder = builder_of(job)
    if len(chat.messages) <= _MOST_DEFINED_MESSAGES:
        [defined] = builder.slow_twin.build([chat])
        assert _plain(samples) == _plain(defined.samples), "the samples are not the definition's"
    if not chat.answers:
        return _Judge(job, chat).check(samples, dice)
    threads = [thread for group in groups_of(chat, "preference") for thread in group.chats(group.history)]
    return sum(_Judge(job, thread).check(samples, dice) for thread in threads)


def _tags(message):
    return TAG.findall(f"{message.content} {message.reasoning} {message.tool_calls}")


class _Judge:
    """Holds a chat's targets and their contexts to transformers. Tags say which messages a text holds."""

    def __init__(self, job, chat):
        self.chat = chat
        self.source = job.model.templates["default"]
        self.renderer = builder_of(job).renderer
        self.template = self.renderer.templates["default"]
        self.tokenizer = Tokenizer.from_buffer(job.model.files["tokenizer.json"])
        self.positions = {tag: position for position, message in enumerate(chat.messages) for tag in _tags(message)}
        self.drops_reasoning = job.recipe.reasoning == "drop"

    def check(self, samples, dice):
        if self._is_rewritten():
            return 0
        turns = []
        for sample in samples:
            for start, end, _ in sample.targets:
                holders = self._holders(self._text(sample.ids[start:end]))
                assert len(holders) <= 1, "a target holds several messages"
                turns += [(position, sample, start, end) for position in holders]
        assert all(self.chat.messages[position].role == "assistant" for position, *_ in turns)
        judged = dice.sample(turns, min(len(turns), _JUDGED_TARGETS))
        for position, sample, start, end in judged:
            self._check_turn(position, self._text(sample.ids[:start]), self._text(sample.ids[start:end]))
        return len(judged)

    def _is_rewritten(self):
        """Return whether the template gets other messages than the record has. Then only the definition judges."""
        messages = self.chat.messages
        branch = Branch(messages, [1.0] * len(messages), range(len(messages)), self.chat.tools)
        if self.drops_reasoning and any(message.reasoning for message in messages):
            return True
        return self.renderer.adapt(branch, Outcome()).messages != messages

    def _text(self, ids):
        return self.tokenizer.decode(ids.tolist(), skip_special_tokens=False)

    def _holders(self, text):
        return {self.positions[tag] for tag in TAG.findall(text) if tag in self.positions}

    def _render(self, positions, prompt):
        views = self.template.dialect.views([self.chat.messages[position] for position in positions])
        options = {"tools": self.chat.tools, "chat_template": self.source, "add_generation_prompt": prompt}
        try:
            return render_jinja_template([views], **options, **VARIABLES)[0][0]
        except Exception:
            return None

    def _histories(self, position, context):
        """Yield the shortest windows that have all that a turn's context shows, and then its whole history."""
        outline = ChatOutline(self.chat.messages)
        shown = self._holders(context) - {position}  # a turn's own reasoning may be marked as context
        windows = (
            [*outline.kept(start), *range(start, position)] for start in reversed(outline.starts) if start <= position
        )
        window_count = 0
        for window in windows:
            if shown <= set(window):
                yield window
                window_count += 1
            if window_count == 30:
                break
        yield list(range(position))

    def _check_turn(self, position, context, target):
        for history in self._histories(position, context):
            prompt = self._render(history, prompt=True)
            whole = self._render([*history, position], prompt=False)
            if prompt is not None and whole is not None and self._agrees(prompt, whole, context, target):
                return
        raise AssertionError(f"message {position} is not as transformers writes it: {context[-2000:]!r} + {target!r}")

    def _agrees(self, prompt, whole, context, target):
        ending = self.template.ending
        if target.removesuffix(ending.borrowed).removesuffix(ending.borrowed_after_call) not in whole:
            return False
        if supplied_when_off(self.source) is not None and opens_with_empty_thought(target):
            return False
        if whole.startswith(prompt) and "endgeneration" not in self.source:
            is_served = context == served(self.source, prompt, whole)
            return is_served and (context + target).startswith(whole[: len(context + target)])
        # The turn does not open as the generation prompt does, so only the history is certain.
        tags = list(TAG.finditer(prompt))
        return context.startswith(prompt[: tags[-1].end()] if tags else "")


def _try_fresh_seeds(minutes):
    deadline = time.process_time() + 60 * minutes
    cases = 0
    targets = 0
    failures = 0
    while time.process_time() < deadline:
        seed = random.getrandbits(48)
        cases += 1
        try:
            targets += check(drawn_case(seed))
        except Exception:
            failures += 1
            print(f"seed {seed}: {traceback.format_exc(limit=-2)[-1500:]}", flush=True)
    print(f"{cases:,} cases, {targets:,} targets held to transformers, {failures:,} failures")
    return failures


if __name__ == "__main__":
    sys.exit(bool(_try_fresh_seeds(float(sys.argv[1]))))
