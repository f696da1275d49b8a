"""This is the renderer for Jinja chat templates, and the package's front door.

A model may have two templates, `default` and `tool_use`. The renderer chooses one for each branch, adapts the branch to
it, and hands it to the definition or to the fast path.
"""

import datetime
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property

from raysft.reading.decode import to_json
from raysft.recipe.schema import Recipe
from raysft.rendering.branch import Branch
from raysft.rendering.framing import Framing
from raysft.rendering.jinja.abilities import Abilities
from raysft.rendering.jinja.adapting import ADAPTED_TAGS, adapt_branch, needs_adapting
from raysft.rendering.jinja.definition import draft_everything, draft_turns
from raysft.rendering.jinja.fast_path import FastPath
from raysft.rendering.jinja.keys import keys_read_by
from raysft.rendering.jinja.layout import Layout
from raysft.rendering.jinja.probes import ANSWER, USER, probe_kinds_for
from raysft.rendering.jinja.sandbox import SUPPLIED_VARIABLES
from raysft.rendering.jinja.shapes import ShapeAndTexts
from raysft.rendering.jinja.template import Template
from raysft.rendering.outcome import Outcome
from raysft.rendering.renderer import ReadKeys, Renderer, marker_warnings, unverified
from raysft.tokenizing.finding import no_template_error
from raysft.tokenizing.huggingface import HuggingFaceTokenizer
from raysft.tokenizing.model_files import ModelFiles
from raysft.tokenizing.tokenizer import Draft


class JinjaRenderer(Renderer):
    tokenizer: HuggingFaceTokenizer

    def __init__(self, model: ModelFiles, recipe: Recipe, fast: bool) -> None:
        self.tokenizer = HuggingFaceTokenizer(model, recipe.content_tokens, fast)
        self._model = model
        self._recipe = recipe
        self._moves_reasoning = recipe.reasoning == "template"

    @cached_property
    def templates(self) -> dict[str, Template]:
        """The templates by name. They are made on first use, since data with no chats needs no template."""
        variables = {**self._model.variables, **self._recipe.template_variables}
        today = self._recipe.date or datetime.date.today()
        return {
            name: Template(source, variables, today, added_tokens=self.tokenizer.markers)
            for name, source in self._model.templates.items()
        }

    @cached_property
    def _abilities(self) -> dict[str, Abilities]:
        return {name: Abilities(template) for name, template in self.templates.items()}

    @cached_property
    def _fast_paths(self) -> dict[str, FastPath]:
        return {name: FastPath(template, self.tokenizer) for name, template in self.templates.items()}

    def _choose_template(self, branch: Branch) -> str:
        """Return the name of the branch's template."""
        if not self.templates:
            raise no_template_error(self._model.name)
        if branch.adapted_for:  # Adapting may have taken its tools away, which must not change the choice.
            return branch.adapted_for
        if branch.tools and "tool_use" in self.templates:
            return "tool_use"
        return "default"

    # The slow path

    def drafts(self, branch: Branch, outcome: Outcome) -> list[Draft]:
        name = self._choose_template(branch)
        if branch.adapted_for or not needs_adapting(branch):
            drafts = self._draft_adapted(name, branch, outcome)
        else:
            adapted = adapt_branch(branch, self._abilities[name], self._moves_reasoning, outcome)
            drafts = self._draft_adapted(name, adapted.branch, outcome)
            for draft in drafts:
                draft.turns = [adapted.original_positions[turn] for turn in draft.turns]
            for position, skip in adapted.skips.items():
                outcome.drop(branch, position, skip)
        if branch.escaped and not all(self.tokenizer.specials.are_intact(draft.text) for draft in drafts):
            raise unverified("the template escapes its special-token text, which then cannot be encoded as characters")
        return drafts

    def _draft_adapted(self, name: str, branch: Branch, outcome: Outcome) -> list[Draft]:
        if not branch.messages:
            return []
        outcome.notes += self.omission_harms(branch)
        if self._recipe.train_on == "all":
            return draft_everything(self.templates[name], branch, outcome)
        return draft_turns(self.templates[name], branch, outcome)

    # The fast path, whose steps `samples` takes one by one

    def markers(self) -> list[str]:
        """Return all the strings that stay in the shape of a text, under any of the templates."""
        markers = list(ADAPTED_TAGS)
        for template in self.templates.values():
            markers += template.markers.strings
        return markers

    def adapt(self, branch: Branch, outcome: Outcome) -> Branch:
        """Return the branch as its template will get it. It may have other messages than before, or none."""
        name = self._choose_template(branch)
        if not needs_adapting(branch):
            return replace(branch, adapted_for=name)
        adapted = adapt_branch(branch, self._abilities[name], self._moves_reasoning, outcome)
        for position, skip in adapted.skips.items():
            outcome.drop(branch, position, skip)
        return replace(adapted.branch, adapted_for=name)

    def omission_harms(self, branch: Branch) -> Sequence[str]:
        """Return a harm for each part of an adapted branch that the template leaves out, such as its system prompt."""
        abilities = self._abilities[self._choose_template(branch)]
        return abilities.omission_harms(probe_kinds_for(branch.messages), bool(branch.tools), to_json(branch.variables))

    def take_apart(self, branch: Branch, keeps_tools: bool) -> tuple[ShapeAndTexts, Hashable]:
        """Return an adapted branch's shape and texts, and a key for all else that decides how it is written."""
        name = self._choose_template(branch)
        shape_and_texts = self._fast_paths[name].take_apart(branch, keeps_tools)
        variables_json = to_json(branch.variables) if branch.variables else b"null"
        return shape_and_texts, (name, variables_json)

    def layout(self, branch: Branch, shape_and_texts: ShapeAndTexts, keeps_tools: bool) -> Layout:
        return self._fast_paths[self._choose_template(branch)].lay_out(branch, shape_and_texts, keeps_tools)

    # Facts about the templates

    def read_keys(self) -> ReadKeys:
        variables: set[str] = set()
        message_keys: set[str] = set()
        for template in self.templates.values():
            keys = keys_read_by(template.jinja.source)
            variables |= keys.variables
            message_keys |= keys.message_keys
        variables -= {*SUPPLIED_VARIABLES, *self._model.variables}
        return ReadKeys(frozenset(variables), frozenset(message_keys))

    def framing(self) -> Framing | None:
        if not self.templates:
            return None
        return self.templates["default"].framing()

    def stop_ids(self) -> list[int | None]:
        stops = [stop for template in self.templates.values() for stop in template.stop_markers()]
        return list(map(self.tokenizer.token_id, stops))

    def warnings(self) -> list[str]:
        if not self.templates:
            return []
        template = self.templates["default"]
        warnings = []
        if not template.ending.stop:
            warnings.append("The chat template ends a turn with no token, so the model will not learn when to stop.")
        markers = template.marker_pattern.findall(template.render(template.probe([USER, ANSWER])))
        return warnings + marker_warnings(markers, self.tokenizer, self._model.name)
