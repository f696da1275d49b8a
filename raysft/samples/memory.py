"""The public functions that make samples of prompts and completions that are in memory. They need no cluster."""

import operator
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raysft.errors import RaysftError, Reject, UsageError
from raysft.formats.context import context_of
from raysft.formats.load_recipe import load_recipe
from raysft.formats.records.completions import parse_prompt_completion
from raysft.recipe.schema import Recipe
from raysft.recipe.source import Source
from raysft.samples.builder import SampleBuilder
from raysft.tokenizing.model_files import ModelFiles, load_model_files
from raysft.types import IGNORE, Document, Passage, Record, Sample, Span

_LARGEST_INT32 = 2**31 - 1
_SOURCE = "memory"


def samples_from_messages(
    conversations: Sequence[Sequence[Mapping[str, Any]]], replies: Sequence[Any], model: Any, **options: Any
) -> list[Sample]:
    """Return a sample for each list of messages and its reply, through the chat template. Only the reply is trained.

    A reply is a string or a message. `model` is a Hub name, a folder or a transformers tokenizer, and `options` are
    recipe keys, such as `chat_template`.

    Example:
        [sample] = raysft.samples_from_messages([[{"role": "user", "content": "Hi"}]], ["Hello."], tokenizer)
    """
    pairs = _paired(conversations, replies, "conversations", "replies")
    recipe = _recipe_without_limit(options)
    context = context_of(Source.model_validate({"path": _SOURCE}), recipe)
    records: list[Record] = []
    for index, (messages, reply) in enumerate(pairs):
        if isinstance(messages, str | Mapping):
            raise UsageError(f"conversations[{index}] should be a list of messages.")
        try:
            records.append(parse_prompt_completion({"prompt": list(messages), "completion": reply}, context))
            if context.images:
                raise Reject("unsupported_media", "it has an image. Give such records to raysft.prepare.")
        except Reject as refusal:
            raise _no_sample_error(index, refusal) from None
    return _build_samples(records, model, recipe)


def samples_from_strings(
    prompts: Sequence[str], completions: Sequence[str], model: Any, **options: Any
) -> list[Sample]:
    """Return a sample for each prompt and completion, tokenized together as they are, with no template and no EOS.

    A token that spans the join is trained.

    Example:
        [sample] = raysft.samples_from_strings(["Two and two is"], [" four."], "openai-community/gpt2")
    """
    records: list[Record] = []
    for index, (prompt, completion) in enumerate(_paired(prompts, completions, "prompts", "completions")):
        if not isinstance(prompt, str) or not isinstance(completion, str):
            raise UsageError(
                f"prompts[{index}] and completions[{index}] should be strings. For ids, use samples_from_ids."
            )
        records.append(Document([Passage([Span(prompt), Span(completion, 1.0)])], prompt))
    return _build_samples(records, model, _recipe_without_limit(options))


def samples_from_ids(prompts: Sequence[Iterable[int]], completions: Sequence[Iterable[int]]) -> list[Sample]:
    """Return a sample for each prompt and completion, given as token ids. Nothing is added.

    Example:
        [sample] = raysft.samples_from_ids([[5, 6]], [[7, 8]])
    """
    samples = []
    for index, (prompt, completion) in enumerate(_paired(prompts, completions, "prompts", "completions")):
        prompt_ids = _checked_ids(prompt, f"prompts[{index}]")
        ids = prompt_ids + _checked_ids(completion, f"completions[{index}]")
        start = max(1, len(prompt_ids))  # the first token is never trained
        if start >= len(ids):
            raise _no_sample_error(index, Reject("no_target", "its completion has no token that follows another."))
        samples.append(Sample(np.array(ids, np.int32), [(start, len(ids), 1.0)], _SOURCE, index + 1))
    return samples


def per_token_view(samples: Sample | Iterable[Sample]) -> Iterator[dict[str, NDArray[np.int64]]]:
    """Yield one example for each trained token, as ML.NET's CausalLMDataset gives them.

    Each has `input_ids`, `attention_mask` and `labels` of shape (1, n). These labels are shifted already: the last is
    the token that follows the input. Their losses sum to the loss of the sample, which costs one forward pass.

    Example:
        for example in raysft.per_token_view(raysft.samples_from_ids([[5, 6]], [[7, 8]])):
            print(example["input_ids"], example["labels"])
    """
    if isinstance(samples, Sample):
        samples = [samples]
    for sample in samples:
        if any(weight != 1 for _, _, weight in sample.targets):
            raise UsageError("a sample has loss weights other than 1, and `labels` cannot carry them.")
        for start, end, _ in sample.targets:
            for position in range(start, end):
                labels = np.full((1, position), IGNORE, np.int64)
                labels[0, -1] = sample.ids[position]
                ids = sample.ids[None, :position].astype(np.int64)
                yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": labels}


def _paired(
    first: Sequence[Any], second: Sequence[Any], first_name: str, second_name: str
) -> Iterator[tuple[Any, Any]]:
    if isinstance(first, str) or isinstance(second, str):
        raise UsageError(f"{first_name} and {second_name} are lists, with one item for each sample.")
    if len(first) != len(second):
        raise UsageError(f"there are {len(first):,} {first_name} and {len(second):,} {second_name}. Give one for each.")
    return zip(first, second, strict=True)


def _checked_ids(tokens: Iterable[int], name: str) -> list[int]:
    try:
        ids = list(map(operator.index, tokens))
    except TypeError:
        ids = None
    if ids is None or (ids and not 0 <= min(ids) <= max(ids) <= _LARGEST_INT32):
        raise UsageError(f"{name} should be a list of token ids: whole numbers, 0 or more.")
    return ids


def _recipe_without_limit(options: Mapping[str, Any]) -> Recipe:
    return load_recipe({"max_length": _LARGEST_INT32}, **options)


def model_files_of(model: Any, recipe: Recipe) -> ModelFiles:
    """Return the tokenizer files of a Hub name, a folder or a transformers tokenizer."""
    if isinstance(model, str | os.PathLike):
        return load_model_files(load_recipe(recipe, model=model))
    if not hasattr(model, "save_pretrained"):
        raise UsageError(f"`model` is a Hub name, a folder or a transformers tokenizer, not a {type(model).__name__}.")
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        name = getattr(model, "name_or_path", None) or "the tokenizer"
        return replace(model_files_of(folder, recipe), name=name)


def _build_samples(records: Sequence[Record], model: Any, recipe: Recipe) -> list[Sample]:
    builder = SampleBuilder(model_files_of(model, recipe), recipe)
    samples = []
    for index, outcome in enumerate(builder.build(records)):
        if outcome.refusal:
            raise _no_sample_error(index, outcome.refusal)
        for sample in outcome.samples:
            sample.source = _SOURCE
            sample.line = index + 1
        samples += outcome.samples
    return samples


def _no_sample_error(index: int, refusal: Reject) -> RaysftError:
    return RaysftError(f"the pair at index {index} gives no sample ({refusal.reason}): {refusal.detail}")
