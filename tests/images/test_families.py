"""Each family's ids and gradients, against its own processor and model on each sample alone."""

import numpy as np
import pytest
import torch
import transformers

import raysft
from raysft.errors import RaysftError, Reject
from raysft.formats.load_recipe import load_recipe
from raysft.images.processor import expand_with_processor
from raysft.images.rules import RULES, family_of, settings_of
from raysft.modeling import vision
from raysft.modeling.attention import block_mask, dense_mask
from raysft.tokenizing.model_files import load_model_files
from tests.images.families import FAMILIES, OTHER, picture, release
from tests.loading.stores import assert_same, gradient
from tests.support import chat

PICTURES = {"0.png": picture(0), "1.png": picture(1), "tall.png": picture(2, 7, 31)}
ROWS = [
    chat("<image>What is this?", "A river.", images=["0.png"]),
    chat("<image>What is this?", "A river.", images=["1.png"]),
    chat("<image>What is here?", "Bread.", "And here?<image>Tell me.", "The sea.", images=["0.png", "tall.png"]),
    chat("Which one?<image><image>", "The other.", images=["tall.png", "1.png"]),
    chat("What is the weather?", "Different."),
]
SIZES = [(1, 1), (2, 3), (8, 8), (9, 8), (17, 16), (3, 400), (333, 2), (100, 99), (640, 480), (31, 47)]


def by_the_processor(store, sample):
    """The processor's inputs for the sample's record, up to its last trained turn."""
    row = ROWS[sample.line - 1]
    messages = []
    for message in row["messages"]:
        pieces = message["content"].replace("<image>", "\0<image>\0").split("\0")
        parts = []
        for piece in pieces:
            if piece == "<image>":
                parts.append({"type": "image"})
            elif piece:
                parts.append({"type": "text", "text": piece})
        messages.append({"role": message["role"], "content": parts})
    processor = store.decoder().processor
    images = [PICTURES[name] for name in row.get("images", ())]
    for count in range(2, len(messages) + 1, 2):
        text = processor.tokenizer.apply_chat_template(messages[:count], tokenize=False)
        shown = images[: text.count(processor.image_token)]
        inputs = processor(
            images=[shown] if shown else None, text=[text], add_special_tokens=False, return_tensors="pt"
        )
        if inputs["input_ids"][0].tolist() == sample.ids.tolist():
            return inputs
    pytest.fail(f"the processor does not give the ids of line {sample.line}")


def alone(model, store):
    total = 0
    for sample in store.samples():
        logits = model(**by_the_processor(store, sample)).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(sample.labels()[1:]), reduction="sum")
    return total / store.counts["trained_tokens"]


@pytest.fixture
def prepared(prepare, tmp_path):
    def run(family, **keys):
        PICTURES["tall.png"].save(tmp_path / "tall.png")
        folder = tmp_path / "model"
        folder = folder if folder.exists() else release(family, folder)
        store = prepare(ROWS, model=str(folder), max_length=512, out=tmp_path / keys.get("layout", "flat"), **keys)
        assert store.counts["kept"] == len(ROWS) and not store.manifest.statistics["total"]["notes"].get("audit_failed")
        model = getattr(transformers, family.served_by).from_pretrained(folder)
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        model.zero_grad = lambda: [weight.grad.zero_() for weight in model.parameters()]  # some get no gradient
        return store, model

    return run


def loss_over(store, model, collator):
    batch = collator(list(store.packs()))
    return raysft.loss(model, batch)


@pytest.mark.parametrize("name", FAMILIES)
def test_packs_and_trees_have_the_processor_s_ids_and_each_sample_s_own_gradient(name, prepared, monkeypatch):
    flat, model = prepared(FAMILIES[name])
    tree, _ = prepared(FAMILIES[name], layout="tree")
    wanted = gradient(model, [alone(model, flat)])
    assert_same(gradient(model, [loss_over(flat, model, raysft.Collator.for_store(flat, "padded"))]), wanted)
    collator = raysft.checked_collator(model, raysft.Collator.for_store(tree), tell=pytest.fail)
    seen = []
    real = vision._run_tower
    monkeypatch.setattr(
        vision, "_run_tower", lambda base, pixels, device: seen.append(pixels) or real(base, pixels, device)
    )
    for store in (flat, tree):
        assert_same(gradient(model, [loss_over(store, model, collator)]), wanted)
    once = [
        len(pixels["pixel_values"])
        for pixels in tree.decoder().decode(raysft.loading.image_keys.images_of(list(tree.packs()))).values()
    ]
    assert len(once) == 3 and [len(pixels["pixel_values"]) for pixels in seen] == [sum(once)] * 2
    assert seen[0]["pixel_values"].dtype == torch.uint8

    files = load_model_files(load_recipe(model=flat.model))
    rule = RULES[family_of(files.processor)]
    settings = settings_of(files.processor, files.variables)
    for size in SIZES:
        try:
            expected = expand_with_processor(flat.decoder().processor, *size)
        except Reject:
            with pytest.raises(Reject):
                rule(settings, *size)
        else:
            assert rule(settings, *size)[:3] == expected[:3], size


def test_another_family_trains_padded_through_its_own_processor(prepared):
    store, model = prepared(OTHER)
    collator = raysft.checked_collator(model, raysft.Collator.for_store(store), tell=lambda message: None)
    assert collator.attention == "padded"
    assert_same(gradient(model, [loss_over(store, model, collator)]), gradient(model, [alone(model, store)]))


@pytest.mark.parametrize(
    ("name", "broken"),
    [("Qwen3-VL", "raysft.modeling.vision._grid_positions"), ("Gemma 3", "raysft.modeling.forward.two_way_layers")],
)
def test_the_check_finds_wrong_positions_and_a_wrong_mask(name, broken, prepared, monkeypatch):
    store, model = prepared(FAMILIES[name], layout="tree")
    monkeypatch.setattr(broken, lambda first, batch=None: batch["position_ids"] if batch else ())
    with pytest.raises(RaysftError, match="a sample with an image gets another result"):
        raysft.checked_collator(model, raysft.Collator.for_store(store))


def test_flex_attention_s_blocks_cover_an_image_that_is_seen_both_ways():
    position = torch.arange(384)[None]
    end = torch.full_like(position, 384)
    rows = torch.where((position >= 100) & (position < 270), position, -1)
    reach = vision.image_reach({"image_rows": rows})
    dense = dense_mask(end, position, 64, None, reach)[0, 0]
    assert dense[100, 269] and not dense[100, 270] and not dense[99, 100]
    blocks = dense.view(3, 128, 3, 128).any(3).any(1)
    assert np.array_equal(block_mask(end, position, 64, None, reach).to_dense()[0, 0].bool(), blocks)
