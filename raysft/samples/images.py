"""Giving a branch's images their tokens.

A chat template writes one placeholder for each image. The model's processor would replace it with an expansion: a
longer text, with one feature token for each output of the vision tower. This module does the same to a draft, and finds
the feature tokens again once the draft is tokenized.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from raysft.errors import Reject, Skip
from raysft.images.places import MARK
from raysft.images.rules import RULES, Expansion, family_of, settings_of
from raysft.rendering.branch import Branch
from raysft.tokenizing.model_files import ModelFiles
from raysft.tokenizing.tokenizer import Draft, Tokenizer
from raysft.types import Image, ImageSpan, Sample, Target


class ImageExpander:
    """With `fast`, it computes expansions by the rule for the model's family, if any. Else it asks the processor."""

    def __init__(self, model: ModelFiles, fast: bool) -> None:
        self._model = model
        self._fast = fast
        self._expansion = lru_cache(maxsize=4096)(self._compute_expansion)

    def expand(self, draft: Draft, branch: Branch) -> Draft:
        """Return the draft with its placeholders expanded. That is done in text, as tokens may merge at the ends."""
        images = _images_shown(draft, branch)
        if not images:
            return draft
        expansions = [self._expansion(image.width, image.height) for image in images]
        placeholder = expansions[0].placeholder
        text, *texts_after = draft.text.split(placeholder)
        if len(texts_after) != len(images) or MARK.search(draft.text):
            raise Skip(
                "image_dropped",
                f"the chat template writes {placeholder} {len(texts_after)} times for {len(images)} of its images. "
                "Move them to a user's turn, or use a --chat-template that shows them.",
            )
        targets = draft.targets
        for expansion, text_after in zip(expansions, texts_after, strict=True):
            targets = _make_room(targets, len(text), old_length=len(placeholder), new_length=len(expansion.text))
            text += expansion.text + text_after
        return replace(draft, text=text, targets=targets, images=list(zip(images, expansions, strict=True)))

    def _compute_expansion(self, width: int, height: int) -> Expansion:
        from raysft.images.processor import expand_with_processor

        model = self._model
        if not model.processor:
            raise no_processor(model.name)
        if self._fast:
            rule = RULES.get(family_of(model.processor))
            if rule is not None:
                return rule(settings_of(model.processor, model.variables), width, height)
        return expand_with_processor(self._processor, width, height)

    @cached_property
    def _processor(self) -> Any:
        from raysft.images.processor import load_processor

        return load_processor(self._model.processor, self._model.files)


def no_processor(model: str) -> Reject:
    remedy = "Name a --model that sees images. If a key such as `image` holds none, list it in `ignore_keys`."
    return Reject("unsupported_media", f"it has an image, and {model} has no image processor. {remedy}")


def _images_shown(draft: Draft, branch: Branch) -> list[Image]:
    """Return the images of the messages up to the draft's last trained turn, in order."""
    images_by_mark = branch.images or {}
    last_turn = max(draft.turns, default=len(branch.messages))
    images = []
    for message in branch.messages[: last_turn + 1]:
        images += [images_by_mark[mark] for mark in MARK.findall(message.content) if mark in images_by_mark]
    return images


def _make_room(targets: Sequence[Target], position: int, old_length: int, new_length: int) -> list[Target]:
    """Return the targets once the text at `position` has grown to its new length. None of that text is trained."""
    old_end = position + old_length
    growth = new_length - old_length
    before = [(start, min(end, position), weight) for start, end, weight in targets if start < position]
    after = [(max(start, old_end) + growth, end + growth, weight) for start, end, weight in targets if end > old_end]
    return before + after


def set_image_spans(draft: Draft, sample: Sample, tokenizer: Tokenizer) -> None:
    """Tell the sample of a draft with images which of its tokens stand for each image."""
    _, first_expansion = draft.images[0]
    feature = first_expansion.feature
    positions = np.flatnonzero(sample.ids == tokenizer.token_id(feature)).tolist()
    counts = [expansion.text.count(feature) for _, expansion in draft.images]
    if len(positions) != sum(counts):
        raise Reject("special_token", f"its text holds {feature}, which stands for images. Use --special-tokens text.")
    spans = []
    first = 0
    for (image, expansion), count in zip(draft.images, counts, strict=True):
        without_data = Image(image.name, image.width, image.height)
        spans.append(ImageSpan(positions[first], positions[first + count - 1] + 1, without_data, expansion.patches))
        first += count
    sample.images = spans
