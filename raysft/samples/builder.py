"""The sample builder, which turns a batch of records into samples.

`build` takes any record through three steps. It drafts each: a draft is a sample's text with its targets. It tokenizes
all the drafts of the batch in one call. It then finishes each record, which cuts its samples to length. `build_columns`
is the fast path for ordinary chats. `prepare`, `inspect` and the in-memory API all go through this class.
"""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from itertools import islice
from typing import NamedTuple, cast

from raysft.accounting.notes import once_for_a_record
from raysft.accounting.table import first_harm
from raysft.errors import Reject
from raysft.formats.columns.chats import ChatColumns
from raysft.recipe.schema import Recipe
from raysft.rendering.branch import Branch
from raysft.rendering.framing import Framing
from raysft.rendering.jinja.fast_path import FastPathRenderer
from raysft.rendering.jinja.shapes import ShapeSplitter
from raysft.rendering.outcome import Outcome, UntrainedTokens, estimated_tokens
from raysft.rendering.registry import RENDERERS
from raysft.samples.branches import BranchSampler, DraftedBranch, Tokenized
from raysft.samples.chats import ChatPreparer
from raysft.samples.column_builder import ColumnBuilder, ColumnOutcomes, PlannedChat
from raysft.samples.length.overflow import add_within_limit
from raysft.samples.length.windows import rough_characters
from raysft.samples.passages import draft_passage, join_passage
from raysft.samples.planning import PlannedBranch
from raysft.samples.refusals import explain_no_samples, outcome_of_error, refuse_if_harmed
from raysft.samples.rendered import as_own_template
from raysft.samples.sharing import share_prefixes
from raysft.samples.special_tokens import must_escape, text_of_document
from raysft.samples.template_keys import passed_keys
from raysft.samples.token_ids import sample_of_tokens
from raysft.tokenizing.model_files import ModelFiles
from raysft.tokenizing.specials import Finder
from raysft.tokenizing.tokenizer import Draft, Tokenizer
from raysft.types import Chat, Document, Passage, Record, Sample, Tokens

_MOST_DRAFTED_CHARACTERS = 4_000_000
"""A chat whose branches come to more than this is built a few branches at a time, which bounds memory."""


class _DraftedPassage(NamedTuple):
    passage: Passage
    drafts: list[Draft]


_Part = DraftedBranch | PlannedBranch | _DraftedPassage
"""A part of a record that is ready to be tokenized: a branch of a chat, or a passage of a document."""


class SampleBuilder:
    def __init__(self, model: ModelFiles, recipe: Recipe, fast: bool = True) -> None:
        self.model = model
        self.recipe = recipe
        self.renderer = RENDERERS[model.renderer](model, recipe, fast)
        self._chats = ChatPreparer(self.renderer, recipe)
        self._branches = BranchSampler(self.renderer, model, recipe, fast=fast)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.renderer.tokenizer

    @cached_property
    def slow_twin(self) -> "SampleBuilder":
        """A builder with no fast path. It renders the template for every turn, and uses the reference tokenizer."""
        twin = copy(self)
        twin.renderer = self.renderer.slow_twin()
        twin._chats = ChatPreparer(twin.renderer, self.recipe)
        twin._branches = BranchSampler(twin.renderer, self.model, self.recipe, fast=False)
        twin._column_builder = None
        return twin

    @property
    def slow_path_count(self) -> int:
        """How many branches have had to take the slow path so far."""
        return self._branches.slow_path_count

    def stop_ids(self) -> list[int]:
        """Return the tokens that end a turn, and EOS."""
        tokens = dict.fromkeys([*self.renderer.stop_ids(), self.tokenizer.eos_id])
        return [token for token in tokens if token is not None]

    def warnings(self) -> list[str]:
        """Return what the user should know of the tokenizer and the template. Raise if either cannot be used at all."""
        return [*self.model.notices, *self.renderer.warnings()]

    def passed_keys(self, records: Sequence[Record]) -> Mapping[int, object]:
        """Return the keys that the template reads and no format does, by the index of each record that has any."""
        return passed_keys(records, self._chats.read_keys)

    # Records as objects

    def build(self, records: Sequence[Record]) -> list[Outcome]:
        """Return an outcome for each record. The caller gives the samples their source and line."""
        records = list(records)
        text_notes = {}
        for index, record in enumerate(records):
            if type(record) is Document or (type(record) is Chat and record.rendered):
                records[index], text_notes[index] = self._recognize_template(record)

        outcomes = self._draft_tokenize_and_finish(records)
        for index, outcome in enumerate(outcomes):
            text_note = text_notes.get(index)
            if text_note and outcome.samples:
                outcome.notes = [*outcome.notes, text_note]
            if outcome.notes:
                outcomes[index] = refuse_if_harmed(outcome, self.recipe.allow)
        return outcomes

    def _recognize_template(self, record: Record) -> tuple[Record, str | None]:
        """Return what to build for a record that came as one text, with a note if that text is in a chat template."""
        if self.recipe.train_on == "assistant" and "rendered_text" not in self.recipe.allow:
            document = as_own_template(record, self._framing)
            if document:
                return document, "own_template"
        if isinstance(record, Document) and record.is_rendered:
            return record, "rendered_text"
        return record, None

    @cached_property
    def _framing(self) -> Framing | None:
        try:
            return self.renderer.framing()
        except Reject:  # the template refuses a plain chat, so no text is in it
            return None

    def _draft_tokenize_and_finish(self, records: Sequence[Record]) -> list[Outcome]:
        outcomes = []
        parts_by_record = []
        for record in records:
            outcome = Outcome()
            try:
                parts = self._draft(record, outcome)
            except Exception as error:
                outcome = outcome_of_error(error)
                parts = []
            outcomes.append(outcome)
            parts_by_record.append(parts)

        tokenized = iter(self._tokenize([part for parts in parts_by_record for part in parts]))

        for index, (record, parts) in enumerate(zip(records, parts_by_record, strict=True)):
            samples_by_part = list(islice(tokenized, len(parts)))
            if outcomes[index].refusal is None:
                try:
                    self._finish(record, parts, samples_by_part, outcomes[index])
                except Exception as error:
                    outcomes[index] = outcome_of_error(error)
        return outcomes

    def _draft(self, record: Record, outcome: Outcome) -> Sequence[_Part]:
        """Return the parts of the record that still have to be tokenized."""
        if record.left_out:
            _add_parser_losses(record, outcome)
        if isinstance(record, Tokens):
            return []
        if isinstance(record, Document):
            tokenizer = self.tokenizer
            escaped = must_escape(text_of_document(record, tokenizer.eos_text), tokenizer, self.recipe, outcome)
            return [_DraftedPassage(passage, draft_passage(passage, tokenizer, escaped)) for passage in record.passages]

        branches, characters, has_part_weights = self._chats.prepare(record, outcome)
        if len(branches) == 1 or characters * len(branches) < _MOST_DRAFTED_CHARACTERS:
            return [self._branches.draft(branch, characters, has_part_weights) for branch in branches]
        # The tree is too large to hold all its drafts at once, so it is tokenized and finished here.
        for portion in _in_portions(branches):
            parts = [self._branches.draft(branch, characters, has_part_weights) for branch in portion]
            last_finished = max(0, len(outcome.samples) - 1)
            self._finish_parts(parts, self._branches.tokenize(parts), outcome)
            outcome.samples[last_finished:] = share_prefixes(outcome.samples[last_finished:])
        return []

    def _tokenize(self, parts: Sequence[_Part]) -> list[Tokenized]:
        """Return the samples of each part."""
        branches = [part for part in parts if not isinstance(part, _DraftedPassage)]
        passages = [part for part in parts if isinstance(part, _DraftedPassage)]
        samples_by_branch = iter(self._branches.tokenize(branches))
        passage_samples = iter(self.tokenizer.encode([draft for passage in passages for draft in passage.drafts]))
        samples_by_part: list[Tokenized] = []
        for part in parts:
            if isinstance(part, _DraftedPassage):
                samples_by_part.append(list(islice(passage_samples, len(part.drafts))))
            else:
                samples_by_part.append(next(samples_by_branch))
        return samples_by_part

    def _finish(
        self, record: Record, parts: Sequence[_Part], samples_by_part: list[Tokenized], outcome: Outcome
    ) -> None:
        """Complete the record's outcome with its samples, or with the reason why it has none."""
        if isinstance(record, Tokens):
            sample = sample_of_tokens(record, self.tokenizer.vocab_size)
            add_within_limit(sample, self.recipe.max_length, self.recipe.overflow, outcome)
        self._finish_parts(parts, samples_by_part, outcome)
        if record.fields:
            for sample in outcome.samples:
                sample.fields = record.fields
        if outcome.notes:
            outcome.notes = once_for_a_record(outcome.notes)
        if len(outcome.dropped) > 1 and isinstance(record, Chat):
            outcome.dropped = list(dict.fromkeys(outcome.dropped))  # `per_path` meets a shared turn on each path
        if not outcome.samples:
            explain_no_samples(outcome, len(record.left_out or ()), self.recipe.allow)

    def _finish_parts(self, parts: Sequence[_Part], samples_by_part: list[Tokenized], outcome: Outcome) -> None:
        recipe = self.recipe
        for part, samples in zip(parts, samples_by_part, strict=True):
            if not isinstance(part, _DraftedPassage):
                self._branches.finish(part, samples, outcome)
                continue
            passage = part.passage
            sample = join_passage(passage, cast(list[Sample], samples), self.tokenizer)
            if recipe.concat_docs and passage.cut == "segment" and sample.targets:
                outcome.samples.append(sample)  # it is cut later, once it is joined with other documents
                outcome.joinable = True
            else:
                overflow = passage.cut or recipe.overflow
                add_within_limit(sample, recipe.max_length, overflow, outcome, bos_id=self.tokenizer.bos_id)

    # Chats in columns

    def build_columns(self, chats: ChatColumns) -> ColumnOutcomes:
        """Return the samples of the chats that fit and lose nothing. The caller passes the others to `build`."""
        if not len(chats) or not self._column_builder:
            return ColumnOutcomes.none(chats)
        return self._column_builder.build(chats)

    @cached_property
    def _column_builder(self) -> ColumnBuilder | None:
        if not self._branches.planner or not isinstance(self.renderer, FastPathRenderer):
            return None
        markers = Finder([*self.renderer.markers(), *self.tokenizer.specials.strings])
        splitter = ShapeSplitter(markers, arguments_as_text=False, keeps_tools=False)
        return ColumnBuilder(self._plan_placeholder_chat, splitter, self.renderer.tokenizer, self.recipe)

    def _plan_placeholder_chat(self, chat: Chat) -> PlannedChat | None:
        """Plan a chat whose texts are placeholders. Return None if such a chat loses anything, or is escaped."""
        assert self._branches.planner
        outcome = Outcome()
        planned_branches = []
        try:
            for branch in self._chats.prepare(chat, outcome).branches:
                if branch.escaped:
                    return None
                planned = self._branches.planner.plan(branch, has_placeholders=True)
                if planned is None:
                    return None
                outcome.add(planned.render_outcome)
                outcome.notes += planned.plan.notes
                planned_branches.append(planned)
        except Exception as error:
            outcome = outcome_of_error(error)
        if outcome.refusal or outcome.dropped or first_harm(outcome.notes, self.recipe.allow) or not planned_branches:
            return None
        return PlannedChat(answers=[planned_branches], notes=once_for_a_record(outcome.notes))


def _add_parser_losses(record: Record, outcome: Outcome) -> None:
    """Add the turns that the parser dropped to the outcome, with the tokens of those that had a harm."""
    outcome.dropped += record.left_out or ()
    if isinstance(record, Chat):
        for message in record.messages:
            if message.harm:
                outcome.untrained.append(UntrainedTokens(message.harm, estimated_tokens(message)))


def _in_portions(branches: list[Branch]) -> Iterator[list[Branch]]:
    portion: list[Branch] = []
    characters = 0
    for branch in branches:
        portion.append(branch)
        characters += sum(map(rough_characters, branch.messages))
        if characters > _MOST_DRAFTED_CHARACTERS:
            yield portion
            portion = []
            characters = 0
    yield portion
