"""This is the entrance to the fast path of one template. It takes a branch apart, and makes the layout of its shape.

The branch must be adapted already. `samples.planning` comes here through `JinjaRenderer`, first with placeholders for
tools, calls and results too. If that is unsure and the chat is long, it tries again with `keeps_tools`, which leaves
those in the shape for a template that looks into them.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, Protocol, runtime_checkable

from raysft.reading.decode import from_json, to_json
from raysft.rendering.branch import Branch
from raysft.rendering.call_ids import with_call_ids
from raysft.rendering.jinja.adapting import ADAPTED_TAGS
from raysft.rendering.jinja.layout import Layout
from raysft.rendering.jinja.rounds import RoundRenderer
from raysft.rendering.jinja.shapes import ShapeAndTexts, ShapeSplitter
from raysft.rendering.jinja.template import Template
from raysft.rendering.jinja.trials import Trials
from raysft.rendering.jinja.verdicts import VerdictCache
from raysft.rendering.outcome import Outcome
from raysft.rendering.renderer import Unsure
from raysft.tokenizing.huggingface import HuggingFaceTokenizer
from raysft.tokenizing.specials import Finder

_MAX_SHORT_CHAT_MESSAGES = 12
"""In a chat of up to this many messages, every turn is checked against the definition. A longer one has trials."""


class _Caches(NamedTuple):
    """This is what has been learned of the template under one set of variables."""

    rounds: RoundRenderer
    verdicts: VerdictCache


class FastPath:
    """Both methods raise Unsure for a branch that needs the definition."""

    def __init__(self, template: Template, tokenizer: HuggingFaceTokenizer) -> None:
        self._template = template
        self._dialect = template.dialect
        self._tokenizer = tokenizer
        markers = Finder([*template.markers.strings, *ADAPTED_TAGS])
        self._splitter = ShapeSplitter(markers, self._dialect.arguments_as_text, keeps_tools=False)
        self._splitter_keeping_tools = ShapeSplitter(markers, self._dialect.arguments_as_text, keeps_tools=True)
        self._caches_for = lru_cache(maxsize=64)(self._new_caches)

    def take_apart(self, branch: Branch, keeps_tools: bool) -> ShapeAndTexts:
        if self._dialect.embeds_results and any(message.structured for message in branch.messages):
            raise Unsure  # The dialect would parse such a result, and a placeholder is no JSON.
        if keeps_tools:
            if self._dialect.needs_ids:
                branch = replace(branch, messages=with_call_ids(branch.messages))
            return self._splitter_keeping_tools.take_apart(branch)
        # Rounds are learned anew for each set of variables, which pays off for flags, since they have few values.
        if branch.variables and not all(type(value) is bool for value in branch.variables.values()):
            raise Unsure
        return self._splitter.take_apart(branch)

    def lay_out(self, branch: Branch, shape_and_texts: ShapeAndTexts, keeps_tools: bool) -> Layout:
        """Return the layout of a branch that `take_apart` has taken apart."""
        rounds, verdicts = self._caches_for(to_json(branch.variables or None))
        if keeps_tools:
            verdicts = VerdictCache()  # No other chat has these shapes, so their verdicts are not worth keeping.
        elif self._dialect.needs_ids and any(shape.calls for shape in shape_and_texts.messages):
            raise Unsure  # A placeholder is no valid id, so the dialect would replace it.
        is_trained = list(map(bool, branch.weights))
        if len(shape_and_texts.messages) <= _MAX_SHORT_CHAT_MESSAGES:
            return Layout(rounds, shape_and_texts.tools, shape_and_texts.messages, is_trained, verdicts)

        general_shapes = shape_and_texts.messages
        if keeps_tools:
            general_shapes = self._splitter.take_apart(branch).messages
        trials = Trials(rounds, shape_and_texts, general_shapes, is_trained, verdicts)
        layout = Layout(
            rounds,
            shape_and_texts.tools,
            shape_and_texts.messages,
            is_trained,
            verdicts,
            check_length=trials.check_length,
        )
        layout.guards |= trials.check_kinds_of_rounds()
        return layout

    def _new_caches(self, variables_json: bytes) -> _Caches:
        return _Caches(RoundRenderer(self._template, from_json(variables_json), self._tokenizer), VerdictCache())


@runtime_checkable
class FastPathRenderer(Protocol):
    """A renderer with these methods has the fast path. `JinjaRenderer` documents them."""

    tokenizer: HuggingFaceTokenizer

    def markers(self) -> list[str]: ...

    def adapt(self, branch: Branch, outcome: Outcome) -> Branch: ...

    def omission_harms(self, branch: Branch) -> Sequence[str]: ...

    def take_apart(self, branch: Branch, keeps_tools: bool) -> tuple[ShapeAndTexts, Hashable]: ...

    def layout(self, branch: Branch, shape_and_texts: ShapeAndTexts, keeps_tools: bool) -> Layout: ...
