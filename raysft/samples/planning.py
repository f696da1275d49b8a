"""Finding the plan of a branch's shape. Each is made once, and held to the definition when it is."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from raysft.ragged import Flags, flags_of
from raysft.rendering.branch import Branch
from raysft.rendering.jinja.layout import Layout, LaysOut
from raysft.rendering.jinja.rounds import Guards
from raysft.rendering.jinja.shapes import Parted
from raysft.rendering.outcome import Outcome
from raysft.rendering.renderer import Unsure
from raysft.samples.assembly import Plan
from raysft.tokenizing.specials import Finder

_MOST_PLANS = 5_000
MOST_PLANNED_MESSAGES = 200
"""The plan of a longer chat is not kept, since no other chat is likely to have its shape."""
_MANY_MESSAGES = 32
"""From so many on, a round is worth learning for one chat alone, since the definition's time is quadratic."""


class Planned(NamedTuple):
    branch: Branch
    """As it is adapted for the template."""
    plan: Plan
    texts: list[str]
    remarks: Outcome
    """What adapting noted."""


class Planner:
    def __init__(self, renderer: LaysOut) -> None:
        self._renderer = renderer
        self._plans: dict[Hashable, Plan | None] = {}

    def plan(self, branch: Branch, has_blanks: bool = False) -> Planned | None:
        """None where it needs the definition. A branch that `has_blanks` stands for any texts that its guards admit."""
        remarks = Outcome()
        adapted = self._renderer.adapt(branch, remarks)
        for keeps_tools in _ways(adapted):
            if keeps_tools and has_blanks:
                return None
            with suppress(Unsure):
                parted, setting = self._renderer.parted(adapted, keeps_tools)
                plan = self._plan(adapted, parted, setting, keeps_tools)
                if has_blanks or admits(plan.guards, parted.texts):
                    return Planned(adapted, plan, parted.texts, remarks)
        return None

    def _plan(self, branch: Branch, parted: Parted, setting: Hashable, keeps_tools: bool) -> Plan:
        if len(self._plans) > _MOST_PLANS:
            self._plans.clear()
        plans = self._plans if len(parted.messages) <= MOST_PLANNED_MESSAGES and not keeps_tools else {}
        key = (setting, parted.tools, parted.messages, *map(bool, branch.weights))
        if key not in plans:
            plans[key] = None
            layout = self._renderer.layout(branch, parted, keeps_tools)
            plans[key] = Plan(layout, len(parted.messages), self._renderer.unshown(branch))
        plan = plans[key]
        if plan is None:
            raise Unsure
        return plan

    def windows(self, branch: Branch, cut: Callable[[Layout, list[str]], Outcome]) -> Outcome | None:
        """What `cut` makes of an adapted branch's layout and texts. None where they need the definition."""
        for keeps_tools in _ways(branch):
            with suppress(Unsure):
                parted, _ = self._renderer.parted(branch, keeps_tools)
                layout = self._renderer.layout(branch, parted, keeps_tools)
                outcome = cut(layout, parted.texts)
                if admits(frozenset(layout.guards), parted.texts):
                    return outcome
        return None


def _ways(branch: Branch) -> Sequence[bool]:
    """For each way to try, whether it keeps tools, calls and results in the shape."""
    if not branch.messages:
        return ()
    if len(branch.messages) < _MANY_MESSAGES:
        return (False,)
    return (False, True)


def admits(guards: Guards, texts: list[str]) -> bool:
    """Whether a chat's texts are among those for which its pieces hold."""
    return not guards or not against_guards(guards, texts).any()


def against_guards(guards: Guards, texts: list[str]) -> Flags:
    """For each text, whether it holds, is, or opens with what a guard names."""
    held, whole, openings = _sought(guards)
    found = held.is_in_each(texts) if held.strings else np.zeros(len(texts), bool)
    if whole:
        found |= flags_of(map(whole.__contains__, texts))
    if openings:
        found |= flags_of(text.startswith(openings) for text in texts)
    return found


@lru_cache(maxsize=256)
def _sought(guards: Guards) -> tuple[Finder, frozenset[str], tuple[str, ...]]:
    def of_kind(kind: str) -> list[str]:
        return [text for how, text in guards if how == kind]

    return Finder(of_kind("holds")), frozenset(of_kind("is")), tuple(of_kind("opens"))
