"""Finding the plan for a branch, which is the first step of the fast path.

A branch's shape is the branch without its texts. Its plan says how the samples of any branch of that shape are made
(see `assembly.py`), so a plan is made once, checked against the definition, and cached. A plan may have guards, which
name texts that the template treats specially. A branch with such a text takes the slow path.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from raysft.ragged import Flags, flags_of
from raysft.rendering.branch import Branch
from raysft.rendering.jinja.fast_path import FastPathRenderer
from raysft.rendering.jinja.guards import GuardKind, Guards
from raysft.rendering.jinja.layout import Layout
from raysft.rendering.jinja.shapes import ShapeAndTexts
from raysft.rendering.outcome import Outcome
from raysft.rendering.renderer import Unsure
from raysft.samples.assembly import ShapePlan
from raysft.tokenizing.specials import Finder

_MOST_PLANS = 5_000
MOST_PLANNED_MESSAGES = 200
"""The plan of a longer chat is not cached, since no other chat is likely to have its shape."""
_MANY_MESSAGES = 32
"""A chat of this many messages is worth a plan that serves it alone, since the slow path's time is quadratic."""


class PlannedBranch(NamedTuple):
    """A branch on the fast path."""

    branch: Branch
    """The branch as the renderer has adapted it to the template."""
    plan: ShapePlan
    texts: list[str]
    render_outcome: Outcome
    """What adapting noted."""


class Planner:
    def __init__(self, renderer: FastPathRenderer) -> None:
        self._renderer = renderer
        self._plans: dict[Hashable, ShapePlan | None] = {}
        """None stands for a shape that needs the slow path."""

    def plan(self, branch: Branch, has_placeholders: bool = False) -> PlannedBranch | None:
        """Return the branch with its plan, or None if it needs the slow path.

        A branch that `has_placeholders` stands for many others, and the caller holds their texts to the guards.
        """
        render_outcome = Outcome()
        adapted = self._renderer.adapt(branch, render_outcome)
        for keeps_tools in _keeps_tools_choices(adapted):
            if keeps_tools and has_placeholders:
                return None
            with suppress(Unsure):
                shape_and_texts, setting = self._renderer.take_apart(adapted, keeps_tools)
                plan = self._cached_plan(adapted, shape_and_texts, setting, keeps_tools)
                if has_placeholders or _pass_guards(plan.guards, shape_and_texts.texts):
                    return PlannedBranch(adapted, plan, shape_and_texts.texts, render_outcome)
        return None

    def _cached_plan(
        self, branch: Branch, shape_and_texts: ShapeAndTexts, setting: Hashable, keeps_tools: bool
    ) -> ShapePlan:
        """Return the plan of the branch's shape. Raise `Unsure` if there can be none."""
        if len(self._plans) > _MOST_PLANS:
            self._plans.clear()
        if keeps_tools or len(shape_and_texts.messages) > MOST_PLANNED_MESSAGES:
            return self._make_plan(branch, shape_and_texts, keeps_tools)
        key = (setting, shape_and_texts.tools, shape_and_texts.messages, *map(bool, branch.weights))
        if key not in self._plans:
            self._plans[key] = None  # this stays if the next line raises
            self._plans[key] = self._make_plan(branch, shape_and_texts, keeps_tools)
        plan = self._plans[key]
        if plan is None:
            raise Unsure
        return plan

    def _make_plan(self, branch: Branch, shape_and_texts: ShapeAndTexts, keeps_tools: bool) -> ShapePlan:
        layout = self._renderer.layout(branch, shape_and_texts, keeps_tools)
        return ShapePlan(layout, len(shape_and_texts.messages), self._renderer.omission_harms(branch))

    def cut_with_layout(self, branch: Branch, cut: Callable[[Layout, list[str]], Outcome]) -> Outcome | None:
        """Return what `cut` makes of an adapted branch's layout and texts, or None if it needs the slow path."""
        for keeps_tools in _keeps_tools_choices(branch):
            with suppress(Unsure):
                shape_and_texts, _ = self._renderer.take_apart(branch, keeps_tools)
                layout = self._renderer.layout(branch, shape_and_texts, keeps_tools)
                outcome = cut(layout, shape_and_texts.texts)
                if _pass_guards(frozenset(layout.guards), shape_and_texts.texts):  # cutting adds to the guards
                    return outcome
        return None


def _keeps_tools_choices(branch: Branch) -> Sequence[bool]:
    """Return the values of `keeps_tools` to try, in order.

    With it, tools, calls and results stay in the shape. That serves a template which looks into them, but the plan then
    fits no other chat.
    """
    if not branch.messages:
        return ()
    if len(branch.messages) < _MANY_MESSAGES:
        return (False,)
    return (False, True)


def _pass_guards(guards: Guards, texts: list[str]) -> bool:
    return not guards or not caught_by_guards(guards, texts).any()


def caught_by_guards(guards: Guards, texts: list[str]) -> Flags:
    """Flag each text that holds, is, or opens with what a guard names."""
    substrings, whole_texts, openings = _sort_guards(guards)
    is_caught = np.zeros(len(texts), bool)
    if substrings.strings:
        is_caught |= substrings.occurs_in(texts)
    if whole_texts:
        is_caught |= flags_of(map(whole_texts.__contains__, texts))
    if openings:
        is_caught |= flags_of(text.startswith(openings) for text in texts)
    return is_caught


class _SortedGuards(NamedTuple):
    substrings: Finder
    whole_texts: frozenset[str]
    openings: tuple[str, ...]


@lru_cache(maxsize=256)
def _sort_guards(guards: Guards) -> _SortedGuards:
    return _SortedGuards(
        substrings=Finder([text for kind, text in guards if kind is GuardKind.CONTAINS]),
        whole_texts=frozenset(text for kind, text in guards if kind is GuardKind.EQUALS),
        openings=tuple(text for kind, text in guards if kind is GuardKind.STARTS_WITH),
    )
