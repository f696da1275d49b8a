"""Images beside TRL: samples a second up to the device's tensors, an epoch of questions, and memory.

python -m benchmarks.images [QUESTIONS.json --image-root FOLDER] [--model FOLDER] [--parts loading epoch memory]

QUESTIONS has rows with `image_name`, `question` and `answer`, as VQA-RAD does. Without it they are made up.
"""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import PIL.Image
import torch
from transformers import AutoModelForImageTextToText
from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

import raysft
from benchmarks.processes import available_cores, run_python
from raysft.loading.device import to_device
from raysft.modeling.anatomy import trained_vision_modules

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
Row = dict[str, Any]
_GPU = torch.cuda.is_available()
_DTYPE = torch.bfloat16 if _GPU else torch.float32


def made_up(folder: Path, images: int, questions: int) -> list[Row]:
    """Smooth JPEGs of about 640 x 480."""
    random, rows = np.random.default_rng(0), []
    folder.mkdir()
    for number in range(images):
        blocks = PIL.Image.fromarray(random.integers(256, size=(24, 32, 3), dtype=np.uint8))
        blocks.resize((600 + number % 80, 480), PIL.Image.Resampling.BICUBIC).save(folder / f"{number}.jpg")
        asked = [f"What is in place {at} of picture {number}?" for at in range(questions)]
        rows += [{"image_name": str(folder / f"{number}.jpg"), "question": one, "answer": "A patch."} for one in asked]
    return rows


def for_trl(row: Row) -> Row:
    """As a data set gives it, which opens the file and leaves decoding to whoever reads the pixels."""
    messages = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": str(row["answer"])}]
    return {"messages": messages, "images": [PIL.Image.open(row["image_name"])]}


def trl_collator(store: raysft.Store) -> Any:
    """On the model's own processor, with Pillow as raysft has it."""
    processor = store.decoder().processor
    processor.chat_template = processor.tokenizer.chat_template
    return DataCollatorForVisionLanguageModeling(processor)


def stored(rows: list[Row], model: str, out: Path, **keys: Any) -> raysft.Store:
    records = [{key: row[key] for key in ("image_name", "question", "answer")} for row in rows]
    return raysft.prepare(sources=[records], model=model, out=out, **keys)


def seconds(function: Callable[[], Any]) -> float:
    """On a CPU, the CPU time of all threads."""
    clock = time.perf_counter if _GPU else time.process_time
    began = clock()
    function()
    if _GPU:
        torch.cuda.synchronize()
    return clock() - began


def loading(rows: list[Row], model: str, folder: Path) -> None:
    """One question for each image, so that nothing is shared."""
    rows = list({row["image_name"]: row for row in rows}.values())
    store = stored(rows, model, folder / "loading")
    collate = trl_collator(store)

    def theirs() -> None:
        for at in range(0, len(rows), 4):
            collate([for_trl(row) for row in rows[at : at + 4]])

    def ours() -> None:
        for _ in raysft.Batches(store, 1):
            pass

    rounds = [[seconds(side) for side in (ours, theirs)] for _ in range(2)]
    fast, slow = (len(rows) / min(times) for times in zip(*rounds, strict=True))
    print(f"Loading: {fast:.1f} samples a second against {slow:.1f}, {fast / slow:.1f} times as fast.")


def epoch(rows: list[Row], name: str, folder: Path, images: int) -> None:
    """Collation, forward and backward on the images that have nearest the mean of questions. The projector learns."""
    counts = Counter(row["image_name"] for row in rows)
    chosen = sorted(counts, key=lambda image: abs(counts[image] - len(rows) / len(counts)))[:images]
    rows = [row for row in rows if row["image_name"] in chosen]
    store, device = (
        stored(rows, name, folder / "epoch", layout="tree", max_length=2048),
        torch.device("cuda" if _GPU else "cpu"),
    )
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=_DTYPE, use_kernels=False)
    model.to(device)
    for vision, learns in (("all", False), ("projector", True)):
        for part in trained_vision_modules(model, vision).values():
            part.requires_grad_(learns)
    batches = raysft.Batches(store, 1, model=model.train())
    collate = trl_collator(store)
    timed = rows if _GPU else [next(row for row in rows if row["image_name"] == image) for image in chosen]

    def through(losses: Iterable[torch.Tensor]) -> None:
        for loss in losses:
            loss.backward()

    ours = seconds(lambda: through(raysft.loss(model, batch) for batch in batches))
    theirs = seconds(lambda: through(model(**to_device(dict(collate([for_trl(row)])), device)).loss for row in timed))
    theirs *= len(rows) / len(timed)
    asked = f"{len(rows)} questions on {len(chosen)} images"
    print(f"{asked}: {ours:.0f} s against {theirs:.0f} s, {theirs / ours:.1f} times as fast.")


def memory(model: str, folder: Path) -> None:
    peaks = []
    for images in (300, 3000):
        rows, file = made_up(folder / str(images), images, 1), folder / f"{images}.jsonl"
        file.write_bytes(b"\n".join(map(orjson.dumps, rows)))
        script = (
            "import raysft, itertools\n"
            f"store = raysft.prepare(sources=['{file}'], model='{model}', out='{file}.store')\n"
            "[0 for _ in itertools.islice(raysft.Batches(store, 1), 6)]"
        )
        peaks.append(run_python(["-c", script], len(available_cores())).own_peak_bytes)
    print(
        f"300 and 3,000 images: {peaks[0] / 1e6:,.0f} MB and {peaks[1] / 1e6:,.0f} MB, {peaks[1] / peaks[0]:.2f} times."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", nargs="?", type=Path)
    parser.add_argument("--image-root", type=Path, default=Path())
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--images", type=int, default=28 if _GPU else 1, help="how many the part `epoch` takes")
    parser.add_argument(
        "--parts", nargs="+", choices=["loading", "epoch", "memory"], default=["loading", "epoch", "memory"]
    )
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = orjson.loads(given.questions.read_bytes()) if given.questions else made_up(folder / "made", 28, 12)
        rows = [row | {"image_name": str(given.image_root.resolve() / row["image_name"])} for row in rows]
        if "loading" in given.parts:
            loading(rows, given.model, folder)
        if "epoch" in given.parts:
            epoch(rows, given.model, folder, given.images)
        if "memory" in given.parts:
            memory(given.model, folder)


if __name__ == "__main__":
    main()
