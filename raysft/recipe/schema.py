"""This module defines the recipe, which holds everything that decides a store, and how to train on it.

The docstring of each key, here and in the other blocks, is the help that users see in their editor. After changing one,
run `raysft schema > jobs/recipe.schema.json`.
"""

import datetime
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError, WithJsonSchema, field_validator, model_validator

from raysft.objectives import OBJECTIVES
from raysft.recipe.images import ImageOptions
from raysft.recipe.reading import ReadOptions
from raysft.recipe.section import Section
from raysft.recipe.source import Benchmark, Source
from raysft.recipe.training import TrainOptions

_CONTENT_TOKENS = ["<think>", "</think>", "[THINK]", "[/THINK]", "<tool_call>", "</tool_call>"]


class NearDuplicateOptions(Section):
    """These keys say which records `dedup: near` counts as alike."""

    threshold: float = Field(0.8, ge=0.5, le=1)
    """Two records are alike if their 5-word shingles have at least this Jaccard similarity."""
    by: Literal["record", "prompt"] = "record"
    """Compare whole records, or only what comes before the first answer. Neither counts system prompts or tools."""


class Recipe(ReadOptions):
    """A recipe says what to prepare, for which model, and how to train on it.

    Example:
        recipe = raysft.load_recipe("recipe.yaml")
        print(recipe.max_length, [source.name for source in recipe.sources])
    """

    model: str | None = None
    """Use the tokenizer and the chat template of this model, which is a Hub name or a local folder."""
    out: str | None = None
    """Write the store to this folder, local or remote."""
    sources: list[Source] = Field(default_factory=list)
    """Train on these sources."""
    eval: list[Source] = Field(default_factory=list)
    """Evaluate on these sources."""
    eval_fraction: float = Field(0.0, ge=0, lt=1)
    """Hold out this share of the training data for evaluation, picked by a hash of each record's first question."""
    seed: int = Field(0, ge=0, lt=2**63)
    """This seed decides which records are held out, and the order of packs."""

    chat_template: str | None = None
    """Use this Jinja file, named template of the model, or built-in template: chatml, plain, mistral or steerlm."""
    template_variables: dict[str, Any] = Field(default_factory=dict)
    """Pass these variables, such as `enable_thinking`, to the chat template."""
    date: datetime.date | None = None
    """The chat template takes this date for today. The default is the day on which the store was first prepared."""
    add_tokens: list[str] = Field(default_factory=list)
    """Add these special tokens to the tokenizer. `train` grows the embeddings to match."""
    reasoning: Literal["template", "inline", "drop"] = "template"
    """Leave a message's reasoning to the template, put it before the content in `<think>` tags, or drop it."""
    special_tokens: Literal["text", "reject", "allow"] = "text"
    """Choose what a special token's text in a message does: stay text, reject the record, or become the token."""
    content_tokens: list[str] = Field(default_factory=lambda: list(_CONTENT_TOKENS))
    """These special tokens belong in a message's content, so they stay tokens there."""
    images: ImageOptions = Field(default_factory=lambda: ImageOptions.model_validate({}))
    """This block says how images are read."""

    train_on: Literal["assistant", "last", "all"] = "assistant"
    """Train every assistant turn, the last of each branch, or every token."""
    shared_turns: Literal["once", "per_path"] = "once"
    """Train a turn that several branches share once, or once for each leaf."""
    max_length: int = Field(4096, ge=2)
    """A sample has at most this many tokens."""
    pack_length: int | None = Field(None, ge=2)
    """A pack has at most this many tokens. The default is `max_length`; more makes room for large trees and groups."""
    pack_samples: int | None = Field(None, ge=1)
    """A pack has at most this many samples, trees or groups. Use it for steps that are smaller than a full pack."""
    overflow: Literal["turns", "truncate", "drop", "segment"] = "turns"
    """Cut a sample that is too long into windows at turn boundaries, truncate it, drop it, or cut it into segments."""
    layout: Literal["flat", "tree"] = "flat"
    """`tree` stores and computes each shared prefix once. It is the default for `preference` and `binary`."""
    merge_records: bool = True
    """In the tree layout, also merge the prefixes that different records share."""

    dedup: Annotated[bool | Literal["near"], WithJsonSchema({"enum": [False, True, "near"]})] = False
    """Remove exact duplicates, which are otherwise only counted. `near` also removes near-duplicates, by MinHash."""
    near_duplicates: NearDuplicateOptions = Field(default_factory=lambda: NearDuplicateOptions.model_validate({}))
    """This block holds the settings of `dedup: near`."""
    decontaminate: list[Benchmark] = Field(default_factory=list)
    """Remove the training records that contain a question from one of these benchmarks."""
    keep_eval_prompts: bool = False
    """Keep training records that share a question with the evaluation data, which are otherwise removed."""
    max_rejects: float = Field(0.05, ge=0, le=1)
    """The run fails if more than this share of the records is malformed."""
    max_lost: float = Field(0.5, ge=0, le=1)
    """At most this share of a source's records or trainable tokens may be lost for reasons you did not ask for."""
    overwrite: bool = False
    """Prepare the store from scratch, and delete its old files even if a training run still needs them."""
    address: str | None = None
    """Join the Ray cluster at this address, or start one with `local`. By default a small input needs no Ray."""

    train: TrainOptions = Field(default_factory=lambda: TrainOptions.model_validate({}))
    """This block says how `raysft train` runs."""

    @field_validator("dedup", mode="plain")
    @classmethod
    def _check_dedup(cls, dedup: Any) -> bool | str:
        if dedup == "near":
            return "near"
        try:
            return TypeAdapter(bool).validate_python(dedup)
        except ValidationError:
            raise ValueError("should be false, true for exact duplicates, or near") from None

    @model_validator(mode="before")
    @classmethod
    def _default_to_trees_for_groups(cls, keys: Any) -> Any:
        if isinstance(keys, dict) and keys.get("objective", "sft") != "sft":
            return {"layout": "tree", **keys}
        return keys

    @model_validator(mode="after")
    def _check_keys_agree(self) -> "Recipe":
        if self.pack_tokens < self.max_length:
            raise ValueError(f"a pack must hold a sample, so `pack_length` must be at least {self.max_length}")
        if any(source.repeat > 1 for source in self.sources) and any(source.weight for source in self.sources):
            raise ValueError("`repeat` has no effect where weights are given. Use one or the other")
        if self.dedup != "near" and self.near_duplicates != NearDuplicateOptions.model_validate({}):
            raise ValueError("`near_duplicates` has no effect without `dedup: near`. Give that too")
        if not OBJECTIVES[self.objective].has_groups:
            return self
        if self.overflow in ("truncate", "segment"):
            raise ValueError(f"`objective: {self.objective}` never cuts an answer. Set `overflow` to turns or drop")
        if "all" in (self.train_on, *(source.train_on for source in self.all_sources)):
            raise ValueError(f"`objective: {self.objective}` scores answers alone. Remove `train_on: all`")
        if self.chat_template == "steerlm":
            raise ValueError("the steerlm template trains labels, not scored answers. Set `objective: sft`")
        return self

    @property
    def pack_tokens(self) -> int:
        return self.pack_length or self.max_length

    def with_options_of(self, source: Source) -> "Recipe":
        """Return a copy of the recipe with a source's own `train_on`, `allow` and `template_variables`."""
        changes = {
            "train_on": source.train_on or self.train_on,
            "allow": [*self.allow, *source.allow],
            "template_variables": self.template_variables | source.template_variables,
        }
        return self.model_copy(update=changes)

    @property
    def all_sources(self) -> list[Source]:
        """Return the training sources, followed by the evaluation sources."""
        return [*self.sources, *self.eval]

    @property
    def holds_out(self) -> bool:
        """Return whether the store will have evaluation data."""
        return bool(self.eval or self.eval_fraction)

    @property
    def removes_records(self) -> bool:
        """Return whether some search must see every record before any is tokenized."""
        return bool(self.dedup or self.holds_out or self.selects)

    @property
    def selects(self) -> bool:
        """Return whether the recipe removes benchmark leaks or near-duplicates, or caps a source with `take`."""
        return self.dedup == "near" or bool(self.decontaminate) or any(source.take for source in self.all_sources)

    @property
    def curates(self) -> bool:
        """Return whether the recipe selects records, or filters or transforms rows."""
        return self.selects or any(source.transform or source.where for source in self.all_sources)

    def is_eval(self, source: Source) -> bool:
        return any(source.name == eval_source.name for eval_source in self.eval)
