"""This module loads and calls a model's own processor, the class of transformers that prepares its images and text.

The processor is loaded with its Pillow back end. Loading it imports transformers and torch, so `prepare` goes by
`rules.py` where it can.
"""

import inspect
import re
import tempfile
from collections.abc import Mapping
from typing import Any

import orjson
import PIL.Image

from raysft.errors import RaysftError
from raysft.files import write_files
from raysft.images.rules import Expansion, family_of, processor_class_of, size_refusal

TOKEN_TYPE_KEYS = ("token_type_ids", "mm_token_type_ids")
"""Under these keys a processor says which tokens belong to an image."""
_NOT_ABOUT_IMAGES = re.compile("audio|video|chat_template")
_NO_IMAGE_TOKENS = "the model's processor does not say which tokens stand for an image."


def load_processor(processor_files: Mapping[str, str], tokenizer_files: Mapping[str, bytes]) -> Any:
    """Load the processor from these files, without its parts for video and audio.

    It gets an attribute `feature_id`, the id of the token that the vision tower's output replaces.
    """
    from transformers import AutoTokenizer
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    family = family_of(processor_files)
    with tempfile.TemporaryDirectory() as folder:
        encoded_files = {name: text.encode() for name, text in processor_files.items()}
        write_files(folder, {**encoded_files, **tokenizer_files})
        try:
            processor_class = _processor_class(processor_files, tokenizer_files)
            parts = dict.fromkeys(processor_class.get_attributes())  # those for video and audio stay None
            parts["image_processor"] = AutoImageProcessor.from_pretrained(folder, backend="pil")
            parts["tokenizer"] = AutoTokenizer.from_pretrained(folder)
            settings = orjson.loads(processor_files.get("processor_config.json", "{}"))
            settings.pop("processor_class", None)
            processor = _without_part_checks(processor_class)(**(settings | parts))
        except Exception as error:  # any family's code runs here
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            raise RaysftError(f"cannot load the image processor of this {family} model ({cause}).") from None
    config = orjson.loads(processor_files["config.json"])
    processor.feature_id = config.get("image_token_id") or config.get("image_token_index") or processor.image_token_id
    return processor


def _processor_class(processor_files: Mapping[str, str], tokenizer_files: Mapping[str, bytes]) -> Any:
    """Return the class that the files name, or else the family's, as AutoProcessor would."""
    import transformers
    from transformers.models.auto.processing_auto import processor_class_from_name

    # SmolVLM's own class writes the same text as Idefics3's, and wants a package for the time stamps of videos.
    class_name = processor_class_of(processor_files, tokenizer_files).replace("SmolVLM", "Idefics3")
    family = family_of(processor_files).replace("smolvlm", "idefics3")
    named_class = processor_class_from_name(class_name) if class_name else None
    return named_class or transformers.PROCESSOR_MAPPING[transformers.CONFIG_MAPPING[family]]


def _without_part_checks(processor_class: Any) -> Any:
    """Return a subclass of the same name that accepts None for a part."""
    overrides = {"check_argument_for_proper_class": lambda *arguments: None}
    subclass: Any = type(processor_class.__name__, (processor_class,), overrides)
    subclass.get_attributes = staticmethod(processor_class.get_attributes)
    return subclass


def settings_in_effect(processor: Any) -> dict[str, Any]:
    """Return the settings that a loaded processor uses, so that two processors can be compared.

    Their files cannot be compared, since saving a processor fills in its defaults and moves settings between files.
    """
    image_processor = processor.image_processor
    arguments = set(inspect.signature(type(processor).__init__).parameters)
    processor_keys = arguments - set(processor.get_attributes())
    image_keys = set(image_processor.valid_kwargs.__annotations__) - {"min_pixels", "max_pixels"}  # `size` has those

    settings = {key: getattr(processor, key, None) for key in processor_keys if not _NOT_ABOUT_IMAGES.search(key)}
    for key in image_keys:
        settings[f"image_processor.{key}"] = getattr(image_processor, key, None)
    settings["processor_class"] = type(processor).__name__
    settings["image_processor_type"] = type(image_processor).__name__
    return dict(orjson.loads(orjson.dumps(settings, default=str)))  # so that a tuple equals its list


def image_tensors(processor: Any, pictures: list[list[PIL.Image.Image]]) -> dict[str, Any]:
    """Return the processor's tensors for the pictures of each of some samples, without the tensors of their text."""
    texts = [processor.image_token * len(of_sample) for of_sample in pictures]
    tensors = processor(images=pictures, text=texts, do_convert_rgb=True, padding=True, return_tensors="pt")
    return {key: tensor for key, tensor in tensors.items() if key not in ("input_ids", "attention_mask")}


def expand_with_processor(processor: Any, width: int, height: int) -> Expansion:
    """Return what the processor writes for a black image of this size. This is the slow twin of the rules.

    It counts one patch for each feature token.
    """
    placeholder = getattr(processor, "image_token", None)
    if not placeholder:
        raise RaysftError(_NO_IMAGE_TOKENS)
    picture = PIL.Image.new("RGB", (width, height))
    try:
        output = processor(images=[[picture]], text=[placeholder], return_text_replacement_offsets=True)
    except ValueError as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise size_refusal(width, height, cause) from None
    replacements = output.get("text_replacement_offsets", ())
    if not any(replacements):
        raise RaysftError(_NO_IMAGE_TOKENS)
    text = replacements[0][0]["replacement"]
    feature = processor.tokenizer.convert_ids_to_tokens(processor.feature_id)
    return Expansion(placeholder, text, feature, patches=text.count(feature))
