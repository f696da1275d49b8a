"""This module works out which tokens stand for an image, from its size alone and with no torch.

A chat template writes a short placeholder for an image, and the model's processor replaces that with a long text: the
expansion. A family is a `model_type` of transformers, and its rule is a function that computes the expansion. Each rule
copies its processor's arithmetic, rounding included. The slow twin is the processor itself, in `processor.py`, which
also serves the families that have no rule.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import orjson

from raysft.errors import Reject

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
Settings = Mapping[str, Any]
"""The settings of the processor and of its image processor, and the tokenizer's named tokens."""


class Expansion(NamedTuple):
    placeholder: str
    """What the chat template writes for an image."""
    text: str
    """What the processor puts in place of the placeholder."""
    feature: str
    """The token in that text which the vision tower's output replaces."""
    patches: int
    """How many patches the vision tower computes, as a measure of its work."""


def settings_of(processor_files: Mapping[str, str], tokens: Mapping[str, str]) -> Settings:
    """Merge the processor's files and the tokenizer's named tokens into one mapping."""
    preprocessor_config = orjson.loads(processor_files.get("preprocessor_config.json", "{}"))
    processor_config = orjson.loads(processor_files.get("processor_config.json", "{}"))
    image_config = processor_config.get("image_processor", preprocessor_config)
    merged = {**tokens, **image_config, **processor_config}
    return {key: value for key, value in merged.items() if value is not None}


def family_of(processor_files: Mapping[str, str]) -> str:
    return str(orjson.loads(processor_files["config.json"])["model_type"])


def processor_class_of(processor_files: Mapping[str, str], tokenizer_files: Mapping[str, bytes]) -> str:
    """Return the name of the processor's class, or "" if no file has it. The order is AutoProcessor's."""
    configs: list[str | bytes] = [
        processor_files.get("processor_config.json", "{}"),
        processor_files.get("preprocessor_config.json", "{}"),
        tokenizer_files.get("tokenizer_config.json", b"{}"),
        processor_files["config.json"],
    ]
    for config in configs:
        name = orjson.loads(config).get("processor_class")
        if name:
            return str(name)
    return ""


def size_refusal(width: int, height: int, cause: str) -> Reject:
    detail = f"the model's processor refuses its image of {width:,} x {height:,} pixels: {cause}. Crop or pad it."
    return Reject("bad_image", detail)


def _idefics3(settings: Settings, width: int, height: int) -> Expansion:
    """The image is cut into a grid of tiles, which is followed by a small copy of the whole."""
    tile_side = settings.get("max_image_size", {}).get("longest_edge", 364)
    rows, columns = _idefics3_grid(settings, tile_side, width, height)
    fence = "<fake_token_around_image>"
    features = "<image>" * settings.get("image_seq_len", 169)

    text = ""
    tiles = 1
    if rows * columns > 1:
        tiles += rows * columns
        for row in range(1, rows + 1):
            text += "".join(f"{fence}<row_{row}_col_{column}>{features}" for column in range(1, columns + 1))
            text += "\n"
        text += "\n"
    text += f"{fence}<global-img>{features}{fence}"
    return Expansion("<image>", text, "<image>", patches=tiles * (tile_side // 16) ** 2)


def _idefics3_grid(settings: Settings, tile_side: int, width: int, height: int) -> tuple[int, int]:
    """Return the numbers of rows and columns of tiles."""
    if not settings.get("do_image_splitting", True):
        return 1, 1
    longer = max(width, height)
    if settings.get("do_resize", True):
        longer = settings.get("size", {}).get("longest_edge", 1456)
        shorter = _shorter_side(longer, width, height)
        shorter = max(1, shorter + shorter % 2)
        if width >= height:
            width = longer
            height = shorter
        else:
            width = shorter
            height = longer
    tiles_along = math.ceil(longer / tile_side)
    tiles_across = math.ceil(_shorter_side(tiles_along * tile_side, width, height) / tile_side)
    if width >= height:
        return tiles_across, tiles_along
    return tiles_along, tiles_across


def _shorter_side(longer: int, width: int, height: int) -> int:
    """Return the shorter side once the longer is scaled to `longer`.

    The result is truncated, so the operations must stay in the processor's own order.
    """
    aspect_ratio = width / height
    if width >= height:
        return int(longer / aspect_ratio)
    return int(longer * aspect_ratio)


def _qwen(settings: Settings, width: int, height: int) -> Expansion:
    """The image is scaled to lie between two numbers of pixels. Each square of merged patches is one token."""
    if max(width, height) > 200 * min(width, height):
        raise size_refusal(width, height, "one side is over 200 times the other")
    merge_size = settings.get("merge_size", 2)
    token_side = settings.get("patch_size", 14) * merge_size
    size = settings.get("size", {})
    min_pixels = settings.get("min_pixels", size.get("shortest_edge", 56 * 56))
    max_pixels = settings.get("max_pixels", size.get("longest_edge", 28 * 28 * 1280))

    columns = round(width / token_side)
    rows = round(height / token_side)
    pixels = columns * rows * token_side**2
    if pixels > max_pixels:
        shrink = math.sqrt(width * height / max_pixels)
        columns = max(1, math.floor(width / shrink / token_side))
        rows = max(1, math.floor(height / shrink / token_side))
    elif pixels < min_pixels:
        grow = math.sqrt(min_pixels / (width * height))
        columns = math.ceil(width * grow / token_side)
        rows = math.ceil(height * grow / token_side)
    token_count = columns * rows
    token = settings.get("image_token", "<|image_pad|>")
    return Expansion(token, token * token_count, token, patches=token_count * merge_size**2)


def _gemma3(settings: Settings, width: int, height: int) -> Expansion:
    """Every image gets the same number of tokens."""
    opening = settings["boi_token"]
    token = settings["image_token"]
    features = token * settings.get("image_seq_length", 256)
    text = f"\n\n{opening}{features}{settings['eoi_token']}\n\n"
    side = settings.get("size", {}).get("height", 224)
    return Expansion(opening, text, token, patches=(side // 14) ** 2)


def _gemma4(settings: Settings, width: int, height: int) -> Expansion:
    """The image keeps its shape, and is scaled to use as much of a budget of tokens as it can."""
    most_tokens = settings.get("max_soft_tokens", 280)
    pooling_size = settings.get("pooling_kernel_size", 3)
    token_side = pooling_size * settings.get("patch_size", 16)
    scale = math.sqrt(most_tokens * token_side**2 / (width * height))
    columns = math.floor(scale * width / token_side)
    rows = math.floor(scale * height / token_side)
    token_count = columns * rows
    if token_count == 0:  # a very thin image becomes a single row or column
        token_count = min(most_tokens, max(width, height) // min(width, height))
    token = settings["image_token"]
    text = settings["boi_token"] + token * token_count + settings["eoi_token"]
    return Expansion(token, text, token, patches=most_tokens * pooling_size**2)


def _llava(settings: Settings, width: int, height: int) -> Expansion:
    """Every image is cropped or scaled to one size, and each patch is one token."""
    if settings.get("do_center_crop", "crop_size" in settings):
        size = settings.get("crop_size", 224)
    else:
        size = settings["size"]
    if not isinstance(size, dict):
        size = {"width": size, "height": size}
    patches = (size["width"] // settings["patch_size"]) * (size["height"] // settings["patch_size"])
    token_count = patches + settings.get("num_additional_image_tokens", 0)
    if settings.get("vision_feature_select_strategy") == "default":
        token_count -= 1  # this strategy drops the tower's class token
    token = settings.get("image_token", "<image>")
    return Expansion(token, token * token_count, token, patches)


def _internvl(settings: Settings, width: int, height: int) -> Expansion:
    """The image is cut into the grid of tiles whose shape is nearest to its own."""
    tile_size = settings.get("size", {"width": 384, "height": 384})
    tiles = _internvl_tiles(settings, tile_size["width"] * tile_size["height"], width, height)
    if tiles > 1:
        tiles += 1  # a thumbnail of the whole
    token = settings["context_image_token"]
    features = token * settings.get("image_seq_length", 256) * tiles
    text = settings["start_image_token"] + features + settings["end_image_token"]
    return Expansion(token, text, token, patches=tiles * (tile_size["width"] // 14) ** 2)


def _internvl_tiles(settings: Settings, tile_area: int, width: int, height: int) -> int:
    """Return the number of tiles. Of two grids that are equally near, the larger wins if the image fills half of it."""
    fewest_tiles = settings.get("min_patches", 1)
    most_tiles = settings.get("max_patches", 12)
    grids = [(columns, rows) for columns in range(1, most_tiles + 1) for rows in range(1, most_tiles // columns + 1)]
    best_distance = math.inf
    best_tiles = 1
    for columns, rows in sorted(grids, key=math.prod):
        tiles = columns * rows
        if tiles < fewest_tiles:
            continue
        distance = abs(width / height - columns / rows)
        fills_half = width * height > tile_area * tiles / 2
        if distance < best_distance or (distance == best_distance and fills_half):
            best_distance = distance
            best_tiles = tiles
    return best_tiles


RULES: dict[str, Callable[[Settings, int, int], Expansion]] = {
    "idefics3": _idefics3,
    "smolvlm": _idefics3,
    "qwen2_5_vl": _qwen,
    "qwen3_vl": _qwen,
    "qwen3_vl_moe": _qwen,
    "qwen3_5": _qwen,
    "qwen3_5_moe": _qwen,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "llava": _llava,
    "internvl": _internvl,
}
"""The rule of each family. Only these families train on packs with images."""

_USUAL_CLASSES: dict[Callable[..., Expansion], tuple[str, ...]] = {
    _idefics3: ("Idefics3", "SmolVLM"),
    _qwen: ("Qwen2VL", "Qwen2_5_VL", "Qwen3VL"),
    _gemma3: ("Gemma3",),
    _gemma4: ("Gemma4",),
    _llava: ("Llava", "CLIP", "Siglip"),
    _internvl: ("InternVL", "GotOcr2"),
}
"""The processors and image processors that each rule follows, as of transformers 5.27, without their suffixes."""
_CLASS_SUFFIX = re.compile(r"(Image)?Processor(Fast|Pil)?$")


def has_rule(family: str) -> bool:
    return family in RULES


def has_usual_classes(processor_files: Mapping[str, str], tokenizer_files: Mapping[str, bytes]) -> bool:
    """Return whether the family's rule was written for this processor. Pixtral, for one, is a `llava` with another."""
    rule = RULES.get(family_of(processor_files))
    if rule is None:
        return False
    class_names = [
        processor_class_of(processor_files, tokenizer_files),
        settings_of(processor_files, {}).get("image_processor_type"),
    ]
    return all(_CLASS_SUFFIX.sub("", name) in _USUAL_CLASSES[rule] for name in class_names if name)
