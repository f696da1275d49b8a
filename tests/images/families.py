"""A tiny random model of each family that sees, with its processor's files and its own chat template."""

import io
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.Image
import torch
import transformers

from tests import support
from tests.training.families import DELTA, DENSE, EYE, LOCAL, PATCHES, PER_LAYER, QWEN_EYE, SECTIONS, TWO


class Family(NamedTuple):
    served_by: str
    template: str
    tokens: dict
    """The tokenizer's named tokens. The first is the one that features replace."""
    config: dict
    of_images: dict
    of_processor: dict


def wrapped(text, vision, **others):
    return {"text_config": text, "vision_config": vision, **others}


def named(*tokens):
    return {f"extra{index}_token": token for index, token in enumerate(tokens)}


CHATML = ("<|im_start|>", "<|im_end|>")
IDEFICS_TOKENS = named("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<|im_start|>")
IDEFICS = wrapped({**TWO, "model_type": "llama"}, PATCHES, scale_factor=2)
TILES = {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 16}}
TILES |= {"max_image_size": {"longest_edge": 8}}
QWEN_TOKENS = named("<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>", *CHATML)
QWEN = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 2, "min_pixels": 32, "max_pixels": 200}
WINDOWS = {**QWEN_EYE, "depth": 2, "window_size": 8, "fullatt_block_indexes": [1]}
SQUARE = {"height": 8, "width": 8}
CLIP = {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 8}, "crop_size": SQUARE}
CLIP_EYE = {**PATCHES, "model_type": "clip_vision_model", "num_hidden_layers": 2}
STRATEGY = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
GEMMA_EYE = {**EYE, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 256, "patch_size": 2}
INTERNVL = support.CHATML.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<IMG_CONTEXT>\n' if part.type == 'image' else part.text }}{% endfor %}{% endif %}",
)

FAMILIES = {
    "Idefics3": Family(
        "Idefics3ForConditionalGeneration", "idefics3", IDEFICS_TOKENS, IDEFICS, TILES, {"image_seq_len": 1}
    ),
    "SmolVLM": Family(
        "SmolVLMForConditionalGeneration", "smolvlm", IDEFICS_TOKENS, IDEFICS, TILES, {"image_seq_len": 1}
    ),
    "Qwen2.5-VL": Family(
        "Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl", QWEN_TOKENS, wrapped(TWO | SECTIONS, WINDOWS), QWEN, {}
    ),
    "Qwen3-VL": Family(
        "Qwen3VLForConditionalGeneration",
        "qwen3_vl",
        QWEN_TOKENS,
        wrapped(TWO | SECTIONS, {**QWEN_EYE, "deepstack_visual_indexes": [0]}),
        QWEN,
        {},
    ),
    "Qwen3.5": Family(
        "Qwen3_5ForConditionalGeneration", "qwen3_5_nothink", QWEN_TOKENS, wrapped(TWO | DELTA, QWEN_EYE), QWEN, {}
    ),
    "Gemma 3": Family(
        "Gemma3ForConditionalGeneration",
        "gemma3",
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
        | named("<start_of_turn>", "<end_of_turn>"),
        wrapped(LOCAL, PATCHES, mm_tokens_per_image=4),
        {"image_processor_type": "Gemma3ImageProcessor", "size": SQUARE},
        {"image_seq_length": 4},
    ),
    "Gemma 4": Family(
        "Gemma4ForConditionalGeneration",
        "gemma4",
        {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
        | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
        | named("<|turn>", "<turn|>"),
        wrapped(
            {**LOCAL, **PER_LAYER, "global_head_dim": 16, "use_bidirectional_attention": "vision"},
            {**GEMMA_EYE, "pooling_kernel_size": 2},
        ),
        {
            "image_processor_type": "Gemma4ImageProcessor",
            "patch_size": 2,
            "max_soft_tokens": 70,
            "pooling_kernel_size": 2,
        },
        {},
    ),
    "LLaVA": Family(
        "LlavaForConditionalGeneration",
        "llava_next",
        {"image_token": "<image>"},
        wrapped({**TWO, "model_type": "llama"}, CLIP_EYE),
        CLIP,
        STRATEGY,
    ),
    "InternVL": Family(
        "InternVLForConditionalGeneration",
        INTERNVL,
        {"context_image_token": "<IMG_CONTEXT>", "start_image_token": "<img>", "end_image_token": "</img>"}
        | {"video_token": "<video>"}
        | named(*CHATML),
        wrapped({**TWO, "model_type": "qwen2"}, {**EYE, "image_size": 8, "patch_size": 2}),
        {"image_processor_type": "GotOcr2ImageProcessor", "size": SQUARE, "max_patches": 4},
        {"image_seq_length": 4},
    ),
}
OTHER = Family(
    "LlavaNextForConditionalGeneration",
    "llava_next",
    {"image_token": "<image>"},
    wrapped({**DENSE, "model_type": "llama"}, CLIP_EYE, image_grid_pinpoints=[[8, 16], [16, 8]]),
    CLIP | {"image_processor_type": "LlavaNextImageProcessor", "image_grid_pinpoints": [[8, 16], [16, 8]]},
    STRATEGY,
)
"""A family that has no rule."""


def release(family, folder, seed=0):
    """Write the model, and give its folder. The feature's token is number 1."""
    folder = Path(folder)
    template = family.template if "{" in family.template else Path(support.stock_template(family.template)).read_text()
    support.write_tokenizer(folder, template, ("<|endoftext|>", *family.tokens.values()))
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | {"pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"extra_special_tokens": family.tokens}))
    (folder / "preprocessor_config.json").write_text(json.dumps(family.of_images))
    (folder / "processor_config.json").write_text(json.dumps(family.of_processor))
    kind = getattr(transformers, family.served_by)
    key = "image_token_index" if "image_token_id" in kind.config_class.attribute_map else "image_token_id"
    torch.manual_seed(seed)
    model = kind(kind.config_class(**json.loads(json.dumps(family.config)), **{key: 1}))
    for name, parameter in model.named_parameters():  # Gemma 3's projector starts at zero, and the others see little
        if parameter.ndim > 1 and not any(part in name for part in ("language_model", "text_model", "lm_head")):
            parameter.data.normal_(0, 0.2)
    model.save_pretrained(folder)
    return str(folder)


def picture(seed, width=12, height=9, mode="RGB"):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return PIL.Image.fromarray(pixels).convert(mode)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()
