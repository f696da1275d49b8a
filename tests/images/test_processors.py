"""Which models' processors are refused, and which are taken for the store's own."""

import json
import shutil
from pathlib import Path

import pytest
import transformers

from raysft.errors import RaysftError
from raysft.formats.load_recipe import load_recipe
from raysft.images.placement import check_placement
from raysft.modeling.weights.compatibility import check_model
from raysft.tokenizing.model_files import load_model_files
from tests.images.families import FAMILIES, OTHER, SQUARE, named, release
from tests.support import chat

ROW = chat("What?", "A river.", image="0.png")
PIXTRAL = {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 16}, "patch_size": 4}
OF_PIXTRAL = {"processor_class": "PixtralProcessor", "patch_size": 4, "image_token": "<image>"}
OF_NEXT = OTHER.of_processor | {"processor_class": "LlavaNextProcessor"}
TILED = OTHER.of_images | {"image_processor_type": "LlavaOnevisionImageProcessor", "size": SQUARE}
INEXACT = {
    "Pixtral": ("llava", PIXTRAL, OF_PIXTRAL, "(other tokens|requires the Torchvision)"),
    "a rule's family with another processor": ("llava", OTHER.of_images, OF_NEXT, "other tokens"),
    "LLaVA-OneVision, whose image is smaller beside another": (
        "llava_onevision",
        TILED,
        {"num_image_tokens": 4},
        "other tokens",
    ),
    "Mllama": ("mllama", {"image_processor_type": "MllamaImageProcessor"}, {}, "which tokens stand for an image"),
    "PaliGemma": (
        "paligemma",
        {"image_processor_type": "SiglipImageProcessor", "image_seq_length": 4},
        {},
        "other tokens",
    ),
}


def edit(file, **keys):
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


def model_with(folder, family, of_images, of_processor):
    """Its weights are another family's, which `prepare` does not read."""
    tokens = {"image_token": "<image>", "bos_token": "<s>"} | named("[IMG_BREAK]", "[IMG_END]", "<|python_tag|>")
    release(FAMILIES["LLaVA"]._replace(tokens=tokens, of_images=of_images, of_processor=of_processor), folder)
    (folder / "config.json").write_text(json.dumps({"model_type": family, "image_token_index": 1, "vision_config": {}}))
    return str(folder)


@pytest.mark.parametrize("name", INEXACT)
def test_a_family_that_cannot_be_placed_is_refused_before_any_work_and_still_takes_text(name, prepare, tmp_path):
    *settings, cause = INEXACT[name]
    model = model_with(tmp_path / "model", *settings)
    with pytest.raises(RaysftError, match=f"cannot place them exactly.*{cause}"):
        prepare([chat("What?", "No."), ROW], model=model)
    assert [file.name for file in (tmp_path / "store").rglob("*") if file.is_file()] == ["index.json"]
    assert prepare([chat("What?", "No.")], model=model).counts["kept"] == 1


def test_a_processor_with_a_tensor_that_follows_the_text_is_refused(tmp_path, monkeypatch):
    model = load_model_files(load_recipe(model=release(OTHER, tmp_path)))
    call = transformers.LlavaNextProcessor.__call__

    def with_a_mask(processor, **inputs):
        tensors = call(processor, **inputs)
        return tensors | {"cross_attention_mask": tensors["attention_mask"]}

    monkeypatch.setattr(transformers.LlavaNextProcessor, "__call__", with_a_mask)
    with pytest.raises(RaysftError, match="it takes `cross_attention_mask`"):
        check_placement("it", model.processor, model.files)


@pytest.mark.parametrize("family", [*FAMILIES.values(), OTHER], ids=[*FAMILIES, "another"])
def test_a_processor_that_was_saved_again_is_the_same_and_a_changed_one_is_not(family, prepare, tmp_path, monkeypatch):
    store = prepare([ROW], model=release(family, tmp_path / "model"), max_length=512)
    saved = Path(shutil.copytree(tmp_path / "model", tmp_path / "saved"))
    processor = store.decoder().processor
    (saved / "preprocessor_config.json").unlink()
    processor.to_json_file(saved / "processor_config.json")
    assert check_model(store, str(saved)) == []
    again = prepare([ROW], model=str(saved), max_length=512, out=tmp_path / "again")
    assert again.manifest.shards == store.manifest.shards and not again.manifest.statistics["total"]["notes"]

    # The trial that an unusual processor gets must let the usual ones pass.
    monkeypatch.setattr("raysft.images.placement.has_usual_classes", lambda *files: False)
    check_placement("it", store.manifest.images["processor"], store.tokenizer_files())

    of_images = json.loads((saved / "processor_config.json").read_text())["image_processor"]
    edit(saved / "processor_config.json", image_processor=of_images | {"image_mean": [0.1, 0.2, 0.3]})
    with pytest.raises(RaysftError, match=r"another image processor: its `image_processor\.image_mean` is \[0\.1"):
        check_model(store, str(saved))


def test_a_changed_limit_of_pixels_is_another_processor(prepare, qwen, tmp_path):
    changed = Path(shutil.copytree(qwen, tmp_path / "changed"))
    edit(changed / "preprocessor_config.json", max_pixels=400)
    with pytest.raises(RaysftError, match=r"another image processor: its `image_processor\.size`"):
        check_model(prepare([ROW]), str(changed))
