"""The renderer for a model's chat templates."""

import datetime
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

from raysft.reading.decode import from_json, to_json
from raysft.recipe.schema import Recipe
from raysft.rendering.branch import Branch
from raysft.rendering.framing import Framing
from raysft.rendering.jinja.abilities import Abilities
from raysft.rendering.jinja.adapting import TAGS, Adapted, adapted, is_plain
from raysft.rendering.jinja.definition import draft_everything, draft_turns
from raysft.rendering.jinja.layout import Layout, Verdicts
from raysft.rendering.jinja.probes import shape_of
from raysft.rendering.jinja.rounds import Rounds
from raysft.rendering.jinja.shapes import Parted, Parter
from raysft.rendering.jinja.template import Template
from raysft.rendering.jinja.trials import Trials
from raysft.rendering.outcome import Outcome
from raysft.rendering.renderer import ReadKeys, Renderer, Unsure, marker_warnings, unverified
from raysft.tokenizing.finding import no_template
from raysft.tokenizing.huggingface import HuggingFaceTokenizer
from raysft.tokenizing.model_files import ModelFiles
from raysft.tokenizing.specials import Finder
from raysft.tokenizing.tokenizer import Draft, shared_length

_SHORT_CHAT = 12
"""Messages. Up to so many, every turn of a shape is held to the definition."""


class JinjaRenderer(Renderer):
    tokenizer: HuggingFaceTokenizer

    def __init__(self, model: ModelFiles, recipe: Recipe, fast: bool) -> None:
        self.tokenizer = HuggingFaceTokenizer(model, recipe.content_tokens, fast)
        self._model, self._recipe = model, recipe
        self._rounds = lru_cache(maxsize=64)(self._new_rounds)

    @cached_property
    def templates(self) -> dict[str, Template]:
        """By name. Made on first use, since data that is not chat needs no template."""
        recipe, markers = self._recipe, self.tokenizer.markers
        variables, today = {**self._model.variables, **recipe.template_variables}, recipe.date or datetime.date.today()
        return {name: Template(source, variables, today, markers) for name, source in self._model.templates.items()}

    def _template_of(self, branch: Branch) -> str:
        if not self.templates:
            raise no_template(self._model.name)
        return branch.adapted_for or ("tool_use" if branch.tools and "tool_use" in self.templates else "default")

    def drafts(self, branch: Branch, outcome: Outcome) -> list[Draft]:
        name = self._template_of(branch)
        write = draft_everything if self._recipe.train_on == "all" else draft_turns
        made = None if branch.adapted_for or is_plain(branch) else self._adapted(name, branch, outcome)
        written, drafts = made.branch if made else branch, []
        if written.messages:
            outcome.notes += self.unshown(written)
            drafts = write(self.templates[name], written, outcome)
        if made:
            for draft in drafts:
                draft.turns = [made.positions[at] for at in draft.turns]
            for at, skip in made.untrained:
                outcome.drop(branch, at, skip)
        if branch.escaped and not all(self.tokenizer.specials.are_intact(draft.text) for draft in drafts):
            raise unverified("the template escapes its special-token text, which then cannot be encoded as characters")
        return drafts

    def unshown(self, branch: Branch) -> Sequence[str]:
        abilities = self._abilities[self._template_of(branch)]
        return abilities.unshown(shape_of(branch.messages), bool(branch.tools), to_json(branch.variables))

    def markers(self) -> list[str]:
        """All that stays in the shape of a text, under any of the templates."""
        return [*TAGS, *(marker for template in self.templates.values() for marker in template.markers.strings)]

    def parted(self, branch: Branch, keeps_tools: bool) -> tuple[Parted, tuple[str, bytes]]:
        """A branch's shape and texts, and all else that decides how it is written."""
        name, variables = self._template_of(branch), branch.variables
        dialect = self.templates[name].dialect
        if variables and not keeps_tools and not all(type(one) is bool for one in variables.values()):
            raise Unsure
        if dialect.embeds_results and any(message.structured for message in branch.messages):
            raise Unsure
        if dialect.needs_ids and keeps_tools:
            branch = replace(branch, messages=dialect.with_ids(branch.messages))
        return self._parters[name][keeps_tools](branch), (name, to_json(variables) if variables else b"null")

    def layout(self, branch: Branch, parted: Parted, keeps_tools: bool) -> Layout:
        name = self._template_of(branch)
        rounds, verdicts = self._rounds(name, to_json(branch.variables or None))
        if not keeps_tools and self.templates[name].dialect.needs_ids and any(one.calls for one in parted.messages):
            raise Unsure  # blanks are no ids, so they would be replaced
        trained = list(map(bool, branch.weights))
        if keeps_tools:
            verdicts = Verdicts()  # no other chat has these shapes
        if len(parted.messages) <= _SHORT_CHAT:
            return Layout(rounds, parted.tools, parted.messages, trained, verdicts)
        kinds = self._parters[name][False](branch).messages if keeps_tools else parted.messages
        trials = Trials(rounds, parted, kinds, trained, verdicts)
        layout = Layout(rounds, parted.tools, parted.messages, trained, verdicts, trials.of_size)
        layout.guards |= trials.of_kinds()
        return layout

    def _new_rounds(self, name: str, variables: bytes) -> tuple[Rounds, Verdicts]:
        return Rounds(self.templates[name], from_json(variables), self.tokenizer), Verdicts()

    @cached_property
    def _parters(self) -> dict[str, list[Parter]]:
        return {
            name: [
                Parter(Finder([*one.markers.strings, *TAGS]), one.dialect.arguments_as_text, keeps)
                for keeps in (False, True)
            ]
            for name, one in self.templates.items()
        }

    def _adapted(self, name: str, branch: Branch, outcome: Outcome) -> Adapted:
        return adapted(branch, self._abilities[name], self._recipe.reasoning == "template", outcome)

    def adapt(self, branch: Branch, outcome: Outcome) -> Branch:
        """The branch as it will be written. It may have other messages, or none."""
        name = self._template_of(branch)
        if is_plain(branch):
            return replace(branch, adapted_for=name)
        made = self._adapted(name, branch, outcome)
        for at, skip in made.untrained:
            outcome.drop(branch, at, skip)
        return replace(made.branch, adapted_for=name)

    @cached_property
    def _abilities(self) -> dict[str, Abilities]:
        return {name: Abilities(template) for name, template in self.templates.items()}

    def read_keys(self) -> ReadKeys:
        keys = [abilities.keys for abilities in self._abilities.values()]
        given = {
            "messages",
            "tools",
            "add_generation_prompt",
            "raise_exception",
            "strftime_now",
            *self._model.variables,
        }
        variables = frozenset(key for one in keys for key in one.variables) - given
        return ReadKeys(variables, frozenset(key for one in keys for key in one.of_messages))

    def framing(self) -> Framing | None:
        if not self.templates:
            return None
        template = self.templates["default"]
        chat = template.sample_chat("u1u")
        request, answer = (message.content for message in chat.messages[-3:-1])
        text = template.render(chat)
        between = text.partition(request)[2].partition(answer)[0]
        prompt = template.render(chat, len(chat.messages) - 2, True).partition(request)[2]
        header = between[: shared_length(between, prompt)]
        # What closes the user's turn is no part of it, since a tool's result may stand there.
        header = header.removeprefix(template.ending.stop).lstrip()
        is_marked = template.marker.search(header) and template.ending.stop
        if not is_marked:
            return None
        return Framing(header, template.ending.stop, template.marker.findall(text), template.empty_thought)

    def stop_ids(self) -> list[int | None]:
        return [self.tokenizer.token_id(stop) for one in self.templates.values() for stop in one.stop_markers()]

    def warnings(self) -> list[str]:
        if not self.templates:
            return []
        template = self.templates["default"]
        markers = template.marker.findall(template.render(template.sample_chat("u1")))
        endless = "The chat template ends a turn with no token, so the model will not learn when to stop."
        return [endless] * (not template.ending.stop) + marker_warnings(markers, self.tokenizer, self._model.name)
