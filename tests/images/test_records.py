"""Images in each shape in which people have them."""

import base64
import io
import json
import random
import tarfile

import numpy as np
import PIL.Image
import PIL.ImageOps
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from tests.formats.test_broken_records import broken
from tests.images.families import FAMILIES, encoded, picture, release
from tests.support import chat

PNG = encoded(picture(0))
BASE64 = base64.b64encode(PNG).decode()
URI = f"data:image/png;base64,{BASE64}"
ASK = {"type": "text", "text": "What?"}
ANSWER = {"role": "assistant", "content": "A river."}
SHOWN = (
    "<|im_start|>user\n<|vision_start|>[0]<|vision_end|>What?<|im_end|>\n<|im_start|>assistant\nA river.<|im_end|>\n"
)


def with_part(part):
    return {"messages": [{"role": "user", "content": [part, ASK]}, ANSWER]}


def shown(store):
    """Return each sample's text, with the number of its picture in place of each image."""
    tokenizer = AutoTokenizer.from_pretrained(store.model)
    numbers = {picture(number).tobytes(): number for number in range(4)}
    texts = []
    for sample in sorted(store.samples(), key=lambda sample: (sample.line, sample.part or ())):
        text = ""
        done = 0
        for start, end, image, _ in sample.images:
            text += f"{tokenizer.decode(sample.ids[done:start])}[{numbers[store.decoder().picture(image).tobytes()]}]"
            done = end
        texts.append(text + tokenizer.decode(sample.ids[done:]))
    return texts


def reasons(store):
    return {entry["line"]: entry["reason"] for entry in store.rejects()}


SHAPES = {
    "image_url": with_part({"type": "image_url", "image_url": {"url": URI, "detail": "low"}}),
    "image_url, a path": with_part({"type": "image_url", "image_url": "0.png"}),
    "input_image": {
        "input": [{"role": "user", "content": [{"type": "input_image", "image_url": URI}, ASK]}],
        "output": [ANSWER],
    },
    "Anthropic": with_part({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}),
    "Bedrock": with_part({"image": {"format": "png", "source": {"bytes": BASE64}}}),
    "Gemini": {
        "contents": [
            {"role": "user", "parts": [{"inlineData": {"mimeType": "image/png", "data": BASE64}}, {"text": "What?"}]},
            {"role": "model", "parts": [{"text": "A river."}]},
        ]
    },
    "Gemini, a file": with_part({"file_data": {"mime_type": "image/png", "file_uri": "0.png"}}),
    "transformers": with_part({"type": "image", "image": "0.png"}),
    "TRL": with_part({"type": "image"}) | {"images": ["0.png"]},
    "LLaMA-Factory": chat("<image>What?", "A river.", images=["0.png"]),
    "LLaVA": {
        "image": "0.png",
        "conversations": [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "A river."}],
    },
    "no marker": chat("What?", "A river.", image=BASE64),
    "Ollama": {"messages": [{"role": "user", "content": "What?", "images": [BASE64]}, ANSWER]},
    "a marker beside its part": {
        "messages": [
            {
                "role": "user",
                "content": [
                    {"type": "image_url", "image_url": {"url": "0.png"}},
                    ASK | {"text": "<IMG_CONTEXT>\nWhat?"},
                ],
            },
            ANSWER,
        ]
    },
    "a question": {"image_name": "0.png", "question": "What?", "answer": "A river."},
    "a header in words": {"Image Name": "0.png", "Question": "What?", "Answer": "A river."},
    "a Windows path": {"image": ".\\0.png", "prompt": "What?", "completion": "A river."},
    "the Cauldron": {
        "images": [{"bytes": BASE64, "path": None}],
        "texts": [{"user": "What?", "assistant": "A river."}],
    },
}


def test_each_shape_gives_the_same_sample_and_the_image_is_stored_once(prepare, tmp_path):
    store = prepare(list(SHAPES.values()))
    assert reasons(store) == {} and dict(zip(SHAPES, shown(store), strict=True)) == dict.fromkeys(SHAPES, SHOWN)
    assert [path.read_bytes() for path in (tmp_path / "store/images").glob("*/*")] == [PNG]
    assert store.counts["duplicates"] == len(SHAPES) - 1 and store.manifest.format_version == 3


def test_parquet_a_tar_and_python_s_own_rows(prepare, tmp_path):
    texts = [{"user": "What?", "assistant": "A river.", "source": "made up"}]
    pq.write_table(
        pa.Table.from_pylist([{"images": [{"bytes": PNG, "path": "x.png"}], "texts": texts}]), tmp_path / "a.parquet"
    )
    members = {
        "7.json": json.dumps(chat("What?", "A river.")).encode(),
        "7.png": PNG,
        "8.png": PNG,
        "8.txt": b"A river.",
    }
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(f"shard/{name}")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    rows = [chat("What?", "A river.", image=image) for image in (picture(0), PNG)]
    assert shown(prepare(tmp_path / "a.parquet")) == [SHOWN]
    assert shown(prepare(tmp_path / "a.tar.gz")) == [SHOWN, SHOWN.replace("What?", "")]
    assert shown(prepare(None, {"dataset": rows, "name": "rows"})) == [SHOWN] * 2


def test_a_pair_on_an_image_and_a_screenshot_in_a_tool_s_result(prepare, tmp_path):
    pair = {"prompt": "What?", "images": ["0.png"], "chosen": "A river.", "rejected": "Bread."}
    store = prepare([pair], objective="preference")
    assert shown(store) == [SHOWN, SHOWN.replace("A river.", "Bread.")] and store.counts["tokens"] < 60
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
    shot = [{"type": "image", "source": {"type": "base64", "data": BASE64}}]
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": shot}]}
    trace = {"messages": [{"role": "user", "content": "Look."}, call, result, ANSWER]}
    [text] = shown(prepare([trace], out=tmp_path / "trace"))
    assert "<tool_response>\n<|vision_start|>[0]<|vision_end|>\n</tool_response>" in text
    gemma = release(FAMILIES["Gemma 4"], tmp_path / "gemma")
    assert reasons(prepare([trace, SHAPES["TRL"]], model=gemma, out=tmp_path / "dropped")) == {1: "image_dropped"}


def test_what_is_wrong_with_an_image_leaves_its_record_out_by_line(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr("raysft.images.header.MOST_PIXELS", 10_000)
    whole = encoded(picture(0, 64, 64), "JPEG")
    files = {
        "cut.jpg": whole[:-300],
        "cut.png": PNG[:-40],
        "page.png": b"<html>",
        "large.png": encoded(picture(0, 101, 100)),
    }
    files |= {"thin.png": encoded(picture(0, 1, 300)), "trailed.jpg": whole + b"more"}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    cases = [
        *[(chat("What?", "No.", image=name), "bad_image") for name in ("cut.jpg", "cut.png", "page.png", "thin.png")],
        (chat("What?", "No.", image="large.png"), "image_too_large"),
        *[(chat("What?", "No.", image=name), "missing_image") for name in ("gone.png", "a" * 300, "\0", "0.png/a")],
        (chat("<image><image>What?", "No.", image="0.png"), "missing_image"),
        (chat("<image>What?", "No.", images=["0.png", "1.png"]), "missing_image"),
        (chat("<image>\nWhat?", "No."), "lone_image_marker"),
        (chat("Hello.", "Hello.", "What? <image>", "No."), "lone_image_marker"),
        (with_part({"type": "input_image", "file_id": "file-1"}), "missing_image"),
        (chat("What?", "No.", image="https://images.invalid/0.png"), "image_not_allowed"),
        (chat("What?", "No.", video="0.mp4"), "unsupported_media"),
        (with_part({"type": "input_audio", "input_audio": {"data": BASE64}}), "unsupported_media"),
        (chat("Draw.", [{"type": "image", "image": "0.png"}]), "unsupported_media"),
        (chat("What?", "Yes.", image="trailed.jpg"), None),
        (chat("Is <image> an SVG tag?", "Yes."), None),
    ]
    expected = {line: reason for line, (_, reason) in enumerate(cases, 1) if reason}
    assert reasons(prepare([row for row, _ in cases])) == expected


def test_a_model_that_does_not_see_refuses_images_by_name(prepare, tiny_tokenizer):
    store = prepare([SHAPES["TRL"], chat("What?", "No.")], model=tiny_tokenizer)
    assert reasons(store) == {1: "unsupported_media"} and store.manifest.format_version == 2


def test_odd_files_give_the_pixels_that_the_processor_makes_of_them(prepare, tmp_path):
    turned = PIL.Image.Exif()
    turned[0x0112] = 6
    see_through = picture(1, mode="RGBA")
    see_through.putalpha(picture(2, mode="L"))
    odd = {
        "turned.jpg": encoded(picture(0, 24, 8), "JPEG", exif=turned),
        "turned.png": encoded(picture(0, 24, 8), exif=turned),
        "turned.webp": encoded(picture(0, 24, 8), "WEBP", exif=turned),
        "turned.tif": encoded(picture(0, 24, 8), "TIFF", exif=turned),
        "alpha.png": encoded(see_through),
        "palette.png": encoded(picture(3, mode="P"), transparency=0),
        "cmyk.jpg": encoded(picture(0, mode="CMYK"), "JPEG"),
        "moving.gif": encoded(picture(0), "GIF", save_all=True, append_images=[picture(1)]),
    }
    for name, data in odd.items():
        (tmp_path / name).write_bytes(data)
    store = prepare([chat("What?", name, image=name) for name in odd])
    decoder = store.decoder()
    for sample, data in zip(sorted(store.samples(), key=lambda sample: sample.line), odd.values(), strict=True):
        [(start, end, image, _)] = sample.images
        upright = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data)))
        wanted = decoder.processor.image_processor([upright])
        batch = decoder.join_pixels([*decoder.decode([image]).values()])
        assert (image.width, image.height) == upright.size and end - start == np.prod(wanted["image_grid_thw"]) // 4
        assert np.allclose(batch["pixel_values"] * batch["scale"] + batch["shift"], wanted["pixel_values"], atol=1e-5)


def test_max_pixels_scales_an_image_down(prepare):
    store = prepare([SHAPES["TRL"]], images={"max_pixels": 50})
    [(start, end, image, _)] = next(store.samples()).images
    assert (image.width, image.height, end - start) == (8, 6, 4) and store.decoder().picture(image).size == (8, 6)


@pytest.mark.parametrize(("name", "images"), [("llamafactory_mllm_demo.json", 6), ("llava_qwen_single_images.json", 3)])
def test_public_shapes_are_read(prepare, shared, tmp_path, name, images):
    rows = json.loads((shared / "data/images/shapes" / name).read_text())
    for row in rows:
        for path in row.get("images") or [row["image"]]:
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            picture(0).save(tmp_path / path, "PNG")
    store = prepare(shared / "data/images/shapes" / name, {"image_root": str(tmp_path)}, max_length=1024)
    assert store.counts["kept"] == len(rows) == images and all("<image>" not in text for text in shown(store))


def test_a_computer_call_s_screenshot_is_its_result(prepare):
    call = {"type": "computer_call", "call_id": "1", "action": {"type": "click"}}
    result = {
        "type": "computer_call_output",
        "call_id": "1",
        "output": {"type": "computer_screenshot", "image_url": URI},
    }
    [text] = shown(prepare([{"input": [{"role": "user", "content": "Look."}, call, result], "output": [ANSWER]}]))
    assert '"click"' in text and "<tool_response>\n<|vision_start|>[0]<|vision_end|>\n</tool_response>" in text


def test_a_broken_record_has_a_reason_or_its_images_and_no_mark_is_left_in_a_text(prepare):
    draw = random.Random(0)
    seeds = [*SHAPES.values(), {"image": "0.png", "caption": "A river."}]
    rows = [broken(seed, draw) for seed in seeds for _ in range(25)]
    store = prepare(seeds + [row for row in rows if isinstance(row, dict)])
    assert "internal_error" not in reasons(store).values() and min(reasons(store)) > len(seeds)
    assert not any("\ufffe" in text or "<|image_pad|>" in text for text in shown(store))
