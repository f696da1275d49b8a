"""This module checks that raysft can give a model its images exactly as the model's own processor does.

raysft puts a text in place of each image, and makes the images' tensors apart from the text. A processor that no rule
was written for may do more than that, so it is tried on a small batch before any work starts.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import PIL.Image

from raysft.errors import RaysftError
from raysft.images.processor import TOKEN_TYPE_KEYS, expand_with_processor, image_tensors, load_processor
from raysft.images.rules import RULES, Expansion, family_of, has_usual_classes, processor_class_of, settings_of

_TRIAL_SAMPLES = ([(224, 56), (70, 150)], [(96, 96)])
"""The trial's batch has two samples, whose images have these widths and heights."""


def check_placement(model: str, processor_files: Mapping[str, str], tokenizer_files: Mapping[str, bytes]) -> None:
    """Refuse a model whose processor does more than put a text in place of each image."""
    if has_usual_classes(processor_files, tokenizer_files):
        return
    try:
        difference = _find_difference(processor_files, tokenizer_files)
    except RaysftError as error:
        difference = str(error).rstrip(".")
    except Exception as error:  # any family's code runs here
        difference = " ".join(f"a trial of its processor gave {type(error).__name__}: {error}".split())[:300]
    if difference:
        names = [family_of(processor_files), processor_class_of(processor_files, tokenizer_files)]
        kind = ", ".join(name for name in names if name)
        raise RaysftError(
            f"the data has images, and raysft cannot place them exactly for {model} ({kind}): {difference}. "
            "Name a --model of a family such as Qwen3-VL, Gemma 3 or SmolVLM, or leave out the records with images."
        )


def _find_difference(processor_files: Mapping[str, str], tokenizer_files: Mapping[str, bytes]) -> str | None:
    """Make a small batch as raysft would and as the processor does. Return how the two differ, or None."""
    processor = load_processor(processor_files, tokenizer_files)
    expand = _expander(processor, processor_files)
    pictures = []
    with_placeholders = []
    with_image_tokens = []
    for sizes in _TRIAL_SAMPLES:
        expansions = [expand(width, height) for width, height in sizes]
        if any(expansion.feature not in expansion.text for expansion in expansions):
            return "an image has no tokens of its own"
        pictures.append([_noise(width, height) for width, height in sizes])
        with_placeholders.append(_prompt([expansion.placeholder for expansion in expansions]))
        with_image_tokens.append(_prompt([expansion.text for expansion in expansions]))

    options = {"add_special_tokens": False, "padding": True, "return_tensors": "pt"}
    expected = processor(images=pictures, text=with_placeholders, do_convert_rgb=True, **options)
    text_tensors = processor.tokenizer(with_image_tokens, **options)
    for row in range(len(_TRIAL_SAMPLES)):
        if _unpadded_ids(expected, row) != _unpadded_ids(text_tensors, row):
            return "its processor writes other tokens for an image than raysft would"

    actual = image_tensors(processor, pictures)
    for key in TOKEN_TYPE_KEYS:
        if key in actual:
            actual[key] = expected["input_ids"] == processor.feature_id  # as the loader makes it
    for key in sorted(expected.keys() - text_tensors.keys()):
        if key not in actual or not _are_equal(actual[key], expected[key]):
            return f"it takes `{key}`, which depends on the text around the images"
    return None


def _expander(processor: Any, processor_files: Mapping[str, str]) -> Callable[[int, int], Expansion]:
    """Return the function from an image's size to its expansion that `prepare` would use."""
    rule = RULES.get(family_of(processor_files))
    if rule is None:
        return partial(expand_with_processor, processor)
    return partial(rule, settings_of(processor_files, processor.tokenizer.special_tokens_map))


def _noise(width: int, height: int) -> PIL.Image.Image:
    return PIL.Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))


def _prompt(image_texts: list[str]) -> str:
    return "Look" + " and ".join(image_texts) + "What is it?"


def _unpadded_ids(batch: Mapping[str, Any], row: int) -> list[int]:
    is_token = batch["attention_mask"][row].bool()
    return list(batch["input_ids"][row][is_token].tolist())


def _are_equal(first: Any, second: Any) -> bool:
    """Compare two tensors, or two lists of tensors that may be nested."""
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    return np.array_equal(first, second)
