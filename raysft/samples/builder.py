"""Records to samples, a batch at a time. `prepare`, `inspect` and the in-memory API all go through this."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import groupby, islice
from typing import Any, NamedTuple, cast

import numpy as np

from raysft.accounting.notes import once_for_a_record
from raysft.accounting.table import first_harm
from raysft.console import counted
from raysft.errors import RaysftError, Reject, Skip, unexpected
from raysft.formats.columns.chats import ChatColumns
from raysft.reading.decode import to_json
from raysft.recipe.schema import Recipe
from raysft.rendering.branch import Branch
from raysft.rendering.framing import Framing
from raysft.rendering.jinja.layout import LaysOut
from raysft.rendering.jinja.shapes import Parter
from raysft.rendering.outcome import Outcome, UntrainedTokens, estimated_tokens
from raysft.rendering.registry import RENDERERS
from raysft.rendering.renderer import ReadKeys
from raysft.samples.branches import BranchSampler, Drafted, Tokenized
from raysft.samples.column_builder import ColumnBuilder, ColumnOutcomes, PlannedChat
from raysft.samples.flatten import flatten
from raysft.samples.length.overflow import keep
from raysft.samples.length.windows import characters
from raysft.samples.passages import passage_drafts, passage_sample
from raysft.samples.planning import Planned
from raysft.samples.rendered import as_own_template
from raysft.samples.sharing import compacted
from raysft.samples.template_keys import passed_keys, with_template_keys
from raysft.tokenizing.model_files import ModelFiles
from raysft.tokenizing.specials import Finder
from raysft.tokenizing.tokenizer import Draft, Tokenizer
from raysft.types import Chat, Document, Message, Passage, Record, Sample, Tokens

_MOST_DRAFTED = 4_000_000
"""Characters. A record whose branches come to more is built a few of them at a time."""


class DraftedPassage(NamedTuple):
    passage: Passage
    drafts: list[Draft]


class Flattened(NamedTuple):
    branches: list[Branch]
    characters: int
    """At least those of any branch."""
    in_part: bool
    """Whether a message may be trained in part."""


Part = Drafted | Planned | DraftedPassage


class SampleBuilder:
    def __init__(self, model: ModelFiles, recipe: Recipe, fast: bool = True) -> None:
        self.model, self.recipe = model, recipe
        self.renderer = RENDERERS[model.renderer](model, recipe, fast)
        self._branches = BranchSampler(self.renderer, model, recipe, fast)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.renderer.tokenizer

    @cached_property
    def slow_twin(self) -> "SampleBuilder":
        """The same by the definition and the reference tokenizer alone."""
        twin = copy(self)
        twin.renderer = self.renderer.slow_twin()
        twin._branches = BranchSampler(twin.renderer, self.model, self.recipe, fast=False)
        twin._column_builder = None
        return twin

    @property
    def by_definition(self) -> int:
        """How many branches the fast way has not served, so far."""
        return self._branches.by_definition

    def stop_ids(self) -> list[int]:
        """The tokens that end a turn, and EOS."""
        found = dict.fromkeys([*self.renderer.stop_ids(), self.tokenizer.eos_id])
        return [token for token in found if token is not None]

    def warnings(self) -> list[str]:
        """What the user should know of the tokenizer and the template. Raises for one that cannot be used at all."""
        return [*self.model.notices, *self.renderer.warnings()]

    def build(self, records: Sequence[Record]) -> list[Outcome]:
        """An outcome for each record. The caller gives the samples their source and line."""
        given, notes = list(records), {}
        for at, record in enumerate(records):
            if type(record) is Document or (type(record) is Chat and record.rendered):
                given[at], notes[at] = self._as_text(record)
        outcomes = self._build(given)
        for at, outcome in enumerate(outcomes):
            if outcome.samples and notes.get(at):
                outcome.notes = [*outcome.notes, notes[at]]
            if outcome.notes and (refusal := first_harm(outcome.notes, self.recipe.allow)):
                lost = sum(sample.trained_tokens for sample in outcome.samples)
                outcomes[at] = Outcome(refusal=refusal, untrained=[UntrainedTokens(refusal.reason, lost)])
        return outcomes

    def build_columns(self, chats: ChatColumns) -> ColumnOutcomes:
        """The samples of the chats about which there is little to say. The others are for `build`."""
        if not len(chats) or not self._column_builder:
            return ColumnOutcomes.none(chats)
        return self._column_builder.build(chats)

    @cached_property
    def _column_builder(self) -> ColumnBuilder | None:
        if not self._branches.planner or not isinstance(self.renderer, LaysOut):
            return None
        markers = Finder([*self.renderer.markers(), *self.tokenizer.specials.strings])
        return ColumnBuilder(self._plan_blanks, Parter(markers, False, False), self.renderer.tokenizer, self.recipe)

    def _plan_blanks(self, chat: Chat) -> PlannedChat | None:
        """The plans of a chat of blanks. None if a chat of its shape would lose anything, or be escaped."""
        assert self._branches.planner
        outcome = Outcome()
        planned = []
        try:
            for branch in self._branches_of(chat, outcome).branches:
                one = None if branch.escaped else self._branches.planner.plan(branch, has_blanks=True)
                if one is None:
                    return None
                outcome.add(one.remarks)
                outcome.notes += one.plan.notes
                planned.append(one)
        except Exception as error:
            outcome = _refused(error)
        if outcome.refusal or outcome.dropped or first_harm(outcome.notes, self.recipe.allow) or not planned:
            return None
        return PlannedChat([planned], once_for_a_record(outcome.notes))

    def _as_text(self, record: Record) -> tuple[Record, str]:
        """A record that came as one text, as it is to be built, with the name of what befell it."""
        is_plain = self.recipe.train_on == "assistant" and "rendered_text" not in self.recipe.allow
        if is_plain and (own := as_own_template(record, self._framing)):
            return own, "own_template"
        return record, "rendered_text" if isinstance(record, Document) and record.is_rendered else ""

    @cached_property
    def _framing(self) -> Framing | None:
        try:
            return self.renderer.framing()
        except Reject:  # the template refuses a plain chat, so no text is in it
            return None

    def _build(self, records: Sequence[Record]) -> list[Outcome]:
        outcomes = []
        drafted = []
        for record in records:
            outcome = Outcome()
            try:
                parts = self._draft(record, outcome)
            except Exception as error:
                outcome, parts = _refused(error), []
            outcomes.append(outcome)
            drafted.append(parts)
        tokenized = iter(self._tokenize([part for parts in drafted for part in parts]))
        for index, (record, parts) in enumerate(zip(records, drafted, strict=True)):
            own = list(islice(tokenized, len(parts)))
            if outcomes[index].refusal is None:
                try:
                    self._finish(record, parts, own, outcomes[index])
                except Exception as error:
                    outcomes[index] = _refused(error)
        return outcomes

    def _tokenize(self, parts: Sequence[Part]) -> list[Tokenized]:
        """The samples of each branch, and those of each passage's drafts."""
        of_branches = iter(self._branches.tokenize([part for part in parts if not isinstance(part, DraftedPassage)]))
        drafts = [draft for part in parts if isinstance(part, DraftedPassage) for draft in part.drafts]
        encoded = iter(self.tokenizer.encode(drafts))
        tokenized: list[Tokenized] = []
        for part in parts:
            if isinstance(part, DraftedPassage):
                tokenized.append(list(islice(encoded, len(part.drafts))))
            else:
                tokenized.append(next(of_branches))
        return tokenized

    def _draft(self, record: Record, outcome: Outcome) -> Sequence[Part]:
        if record.left_out:
            outcome.dropped += record.left_out
            if isinstance(record, Chat):
                outcome.untrained += [
                    UntrainedTokens(one.harm, estimated_tokens(one)) for one in record.messages if one.harm
                ]
        if isinstance(record, Tokens):
            return []
        if isinstance(record, Document):
            eos = self.tokenizer.eos_text
            spans = [span for passage in record.passages for span in passage.spans if not span.markup]
            escape = self._must_escape("\n".join(s.text.removesuffix(eos) if s.eos else s.text for s in spans), outcome)
            return [DraftedPassage(one, passage_drafts(one, self.tokenizer, escape)) for one in record.passages]
        branches, size, in_part = self._branches_of(record, outcome)
        if len(branches) == 1 or size * len(branches) < _MOST_DRAFTED:
            return [self._branches.draft(branch, size, in_part) for branch in branches]
        for some in _in_portions(branches):
            parts = [self._branches.draft(branch, size, in_part) for branch in some]
            known = max(0, len(outcome.samples) - 1)
            self._finish_parts(parts, self._branches.tokenize(parts), outcome)
            outcome.samples[known:] = compacted(outcome.samples[known:])
        return []

    def _branches_of(self, chat: Chat, outcome: Outcome) -> Flattened:
        has_keys, in_part = bool(chat.unread or chat.variables), False
        for message in chat.messages:
            if message.unread or message.parts or (message.extra and message.role != "tool"):
                has_keys, in_part = True, in_part or message.parts is not None
        if has_keys:
            chat = with_template_keys(chat, self._read_keys, outcome)
        if self.recipe.reasoning != "template":
            chat = replace(chat, messages=[self._with_reasoning(message) for message in chat.messages])
        text = "\n".join(_texts(chat))
        if escape := self._must_escape(text, outcome):
            chat = _disguised(chat, self.tokenizer.specials.escape)
        branches = flatten(chat, self.recipe, outcome, escape, self.renderer.whole_branches)
        return Flattened(branches, len(text) + 24 * len(chat.messages), in_part)

    def passed_keys(self, records: Sequence[Record]) -> Mapping[int, object]:
        """The keys that no format reads and the template does, by the index of each record that has any."""
        return passed_keys(records, self._read_keys)

    @cached_property
    def _read_keys(self) -> ReadKeys:
        return self.renderer.read_keys()

    def _with_reasoning(self, message: Message) -> Message:
        if not message.reasoning:
            return message
        thought = f"<think>\n{message.reasoning.strip()}\n</think>\n\n" if self.recipe.reasoning == "inline" else ""
        return replace(message, content=thought + message.content, reasoning=None)

    def _must_escape(self, text: str, outcome: Outcome) -> bool:
        token = self.tokenizer.specials.find(text)
        if token is None:
            return False
        if self.recipe.special_tokens == "reject":
            raise Reject(
                "special_token", f"it holds the special token {token}. Remove it, or use --special-tokens text."
            )
        outcome.notes.append("special_text" if self.recipe.special_tokens == "text" else "special_allowed")
        if self.recipe.special_tokens == "allow" or not self.tokenizer.reads_specials:
            return False
        self.tokenizer.specials.check(text)
        return True

    def _finish_parts(self, parts: Sequence[Part], tokenized: list[Tokenized], outcome: Outcome) -> None:
        recipe = self.recipe
        for part, samples in zip(parts, tokenized, strict=True):
            if not isinstance(part, DraftedPassage):
                self._branches.finish(part, samples, outcome)
                continue
            passage = part.passage
            sample = passage_sample(passage, cast(list[Sample], samples), self.tokenizer)
            if recipe.concat_docs and passage.cut == "segment" and sample.targets:
                outcome.samples.append(sample)
                outcome.joinable = True
            else:
                keep(sample, recipe.max_length, passage.cut or recipe.overflow, outcome, self.tokenizer.bos_id)

    def _finish(self, record: Record, parts: Sequence[Part], tokenized: list[Tokenized], outcome: Outcome) -> None:
        if isinstance(record, Tokens):
            keep(self._from_ids(record), self.recipe.max_length, self.recipe.overflow, outcome)
        self._finish_parts(parts, tokenized, outcome)
        if record.fields:
            for sample in outcome.samples:
                sample.fields = record.fields
        if outcome.notes:
            outcome.notes = once_for_a_record(outcome.notes)
        if len(outcome.dropped) > 1 and isinstance(record, Chat):
            outcome.dropped = list(dict.fromkeys(outcome.dropped))  # `per_path` meets a shared turn on each path
        if not outcome.samples:
            _explain_nothing(outcome, len(record.left_out or ()), self.recipe.allow)

    def _from_ids(self, record: Tokens) -> Sample:
        ids, size = record.prompt + record.completion, self.tokenizer.vocab_size
        if ids and not 0 <= min(ids) <= max(ids) < size:
            wrong = min(ids) if min(ids) < 0 else max(ids)
            raise Reject(
                "bad_token_id", f"id {wrong} is not among the tokenizer's {size:,}. Name the --model that made it."
            )
        targets, at = [], len(record.prompt)
        for weight, run in groupby(record.weights or ()):
            start, at = at, at + len(list(run))
            targets += [(start, at, weight)] if weight else []
        return Sample(np.array(ids, np.int32), targets if record.weights else [(at, len(ids), 1.0)])


def _refused(error: Exception) -> Outcome:
    """The outcome of a record on which building failed. A failure that is not the record's is raised again."""
    if isinstance(error, RaysftError | MemoryError | ImportError):
        raise error
    return Outcome(refusal=error if isinstance(error, Reject) else unexpected(error))


def _explain_nothing(outcome: Outcome, left_out: int, allowed: Sequence[str]) -> None:
    """Give a record without samples its reason: a harm, or else that of its first dropped turn."""
    turns = outcome.dropped[left_out:]
    if refusal := first_harm(outcome.notes, allowed):
        outcome.refusal = refusal
        del outcome.dropped[left_out:]
    elif turns:
        more = f" The record also loses {counted(len(turns) - 1, 'other turn')}." if len(turns) > 1 else ""
        outcome.refusal = Skip(turns[0][0], turns[0][1] + more)
        del outcome.dropped[left_out:]
    else:
        outcome.refusal = Skip(
            "no_target", "it has no assistant turn or other text to train. Give it a reply, or remove it."
        )
    outcome.notes.clear()


def _in_portions(branches: list[Branch]) -> Iterator[list[Branch]]:
    portion: list[Branch] = []
    size = 0
    for branch in branches:
        portion.append(branch)
        if (size := size + sum(map(characters, branch.messages))) > _MOST_DRAFTED:
            yield portion
            portion, size = [], 0
    yield portion


def _texts(chat: Chat) -> list[str]:
    texts = []
    more: list[Any] = [chat.tools, chat.variables] if chat.tools or chat.variables else []
    for message in chat.messages:
        texts.append(message.content)
        if message.reasoning or message.tool_calls or message.extra or not message.role.isalpha():
            texts += (message.role, message.reasoning or "")
            more += (message.tool_calls, message.extra)
    if more:
        texts.append(to_json(more).decode())
    return texts


def _disguised(chat: Chat, escape: Any) -> Chat:
    messages = [
        replace(
            one,
            **{name: escape(getattr(one, name)) for name in ("role", "content", "reasoning", "tool_calls", "extra")},
        )
        for one in chat.messages
    ]
    return replace(chat, messages=messages, tools=escape(chat.tools), variables=escape(chat.variables))
