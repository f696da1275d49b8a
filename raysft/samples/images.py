"""A branch's images among its tokens: each placeholder that the template writes becomes the processor's own text."""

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


class Expander:
    """With `fast`, it goes by the family's rule where there is one. Else it asks the processor."""

    def __init__(self, model: ModelFiles, fast: bool) -> None:
        self._model, self._fast = model, fast
        self._expansion = lru_cache(maxsize=4096)(self._find_expansion)

    @cached_property
    def _processor(self) -> Any:
        from raysft.images.processor import load_processor

        return load_processor(self._model.processor, self._model.files)

    def _find_expansion(self, width: int, height: int) -> Expansion:
        from raysft.images.processor import expansion_by

        model = self._model
        if not model.processor:
            raise no_processor(model.name)
        rule = RULES.get(family_of(model.processor)) if self._fast else None
        if rule is None:
            return expansion_by(self._processor, width, height)
        return rule(settings_of(model.processor, model.variables), width, height)

    def expanded(self, draft: Draft, branch: Branch) -> Draft:
        """It is spliced in as text, since its ends may merge with their neighbours."""
        known = branch.images or {}
        shown = branch.messages[: max(draft.turns, default=len(branch.messages)) + 1]
        images = [known[mark] for message in shown for mark in MARK.findall(message.content) if mark in known]
        if not images:
            return draft
        expansions = [self._expansion(image.width, image.height) for image in images]
        placeholder = expansions[0].placeholder
        text, *pieces = draft.text.split(placeholder)
        if len(pieces) != len(images) or MARK.search(draft.text):
            raise Skip(
                "image_dropped",
                f"the chat template writes {placeholder} {len(pieces)} times for {len(images)} of its images. Move "
                "them to a user's turn, or use a --chat-template that shows them.",
            )
        targets = draft.targets
        for expansion, piece in zip(expansions, pieces, strict=True):
            targets = _around(targets, len(text), len(placeholder), len(expansion.text))
            text += expansion.text + piece
        return replace(draft, text=text, targets=targets, images=list(zip(images, expansions, strict=True)))


def no_processor(model: str) -> Reject:
    remedy = "Name a --model that sees images. If a key such as `image` holds none, list it in `ignore_keys`."
    return Reject("unsupported_media", f"it has an image, and {model} has no image processor. {remedy}")


def _around(targets: Sequence[Target], at: int, was: int, now: int) -> list[Target]:
    """The targets once the text at `at` has grown from one length to another. None of that text is trained."""
    before = [(start, min(end, at), weight) for start, end, weight in targets if start < at]
    after = [(max(start, at + was), end, weight) for start, end, weight in targets if end > at + was]
    return before + [(start + now - was, end + now - was, weight) for start, end, weight in after]


def find_images(draft: Draft, sample: Sample, tokenizer: Tokenizer) -> None:
    """Give a tokenized draft the spans of its images."""
    if not draft.images:
        return
    feature = draft.images[0][1].feature
    places = np.flatnonzero(sample.ids == tokenizer.token_id(feature)).tolist()
    counts = [expansion.text.count(feature) for _, expansion in draft.images]
    if len(places) != sum(counts):
        raise Reject("special_token", f"its text holds {feature}, which stands for images. Use --special-tokens text.")
    spans, done = [], 0
    for (image, expansion), count in zip(draft.images, counts, strict=True):
        stored = Image(image.name, image.width, image.height)
        spans.append(ImageSpan(places[done], places[done + count - 1] + 1, stored, expansion.patches))
        done += count
    sample.images = spans
