"""These test what `export --for` writes and refuses, and how it restarts. They need no other trainer."""

import random
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from raysft.cli.export import command
from raysft.interop.exports import job, mix
from raysft.interop.exports.filling import _bins_by_subset_sum, full_bins
from raysft.interop.exports.trainers import TRAINERS
from raysft.packing.bins import best_fit_decreasing
from raysft.store.reader import open_store
from tests.interop.stores import an_epoch, random_chats, random_trees, rows_in, taught_by, taught_in
from tests.support import ROOT, SMOLLM, chat, write_jsonl


@pytest.fixture
def in_many_files(monkeypatch):
    monkeypatch.setattr(mix, "STRETCH_TOKENS", 300)
    monkeypatch.setattr(mix, "_STRETCH_PACKS", 1)
    monkeypatch.setattr(mix, "_FILE_STRETCHES", 2)
    monkeypatch.setattr(job, "_GROUP_TOKENS", 400)


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def test_the_command_offers_every_trainer():
    assert [list(parameter.type.choices) for parameter in command.params if parameter.name == "trainer"] == [
        list(TRAINERS)
    ]


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_the_files_train_an_epoch_of_the_store_and_datasets_opens_them(raysft, stores, in_many_files, trainer, workers):
    store = stores["trees"]
    assert raysft("export", store.path, "--for", trainer, "--to", "out", "--context-parallel", workers).status == 0
    opened = datasets.load_dataset("out", cache_dir="cache")
    for side, split in (("train", "train"), ("eval", "validation")):
        assert taught_in(Path("out", split), trainer) == taught_by(an_epoch(store, side))
        assert opened[split].to_list() == rows_in(Path("out", split))
    assert len(list(Path("out/train").glob("part-*"))) > 2
    exported = contents("out/tokenizer")
    assert exported.keys() == {*store.tokenizer_files(), "stop_ids.json"}
    for name in ("tokenizer.json", "chat_template.jinja"):
        assert exported[name] == store.tokenizer_files()[name]


@pytest.mark.parametrize("name", ["1/flat", "1/tree", "1/steerlm", "1/dataset", "2/flat", "2/tree", "2/near", "3/flat"])
def test_a_released_store_exports(raysft, name):
    store = open_store(shutil.copytree(ROOT / f"tests/release/format-{name}", "store"))
    done = raysft("export", "store", "--for", "verl", "--to", "out")
    if store.objective != "sft":
        assert done.status == 1 and "groups" in done.err
        return
    assert taught_in(Path("out/train"), "verl").keys() == taught_by(store.samples()).keys()
    assert str(ROOT) not in Path("out/README.md").read_text()
    tokenizer = AutoTokenizer.from_pretrained("out/tokenizer")
    assert len(tokenizer) == store.manifest.tokenizer.vocab_size
    if name == "1/steerlm":
        assert tokenizer.chat_template is None and "No Jinja template writes SteerLM's" in done.err
    else:
        assert tokenizer.chat_template == store.tokenizer_files()["chat_template.jinja"].decode()
        assert tokenizer.eos_token == "<|im_end|>"


@pytest.fixture
def two_sources(prepared):
    """Each pack is one sample, so the samples of a source count its packs."""

    def prepare(*sources):
        for name, count in (("large", 60), ("small", 7)):
            write_jsonl(Path(f"{name}.jsonl"), [chat(f"{name} {index:02}", "an answer") for index in range(count)])
        store = prepared(*sources, pack_samples=1)
        source_of = {next(iter(taught_by([sample]))): sample.source for sample in store.samples()}

        def passes(folder):
            counts = {"large.jsonl": [], "small.jsonl": []}
            for sample, count in taught_in(Path(folder, "train"), "trl").items():
                counts[source_of[sample]].append(count)
            return counts.values()

        return passes

    return prepare


def test_weights_are_kept_and_no_sample_is_left_to_a_later_epoch(raysft, two_sources, in_many_files):
    passes = two_sources("large.jsonl:2", "small.jsonl:1")
    assert "small.jsonl: 4.29 times" in raysft("export", "store", "--for", "trl", "--to", "all").err
    large, small = passes("all")
    assert large == [1] * 60 and Counter(small) == {4: 5, 5: 2}

    raysft("export", "store", "--for", "trl", "--to", "steps", "--steps", 3, "--global-batch", 10)
    assert [sum(counts) for counts in passes("steps")] == [20, 10]
    raysft("export", "store", "--for", "trl", "--to", "one", "--weight", "large.jsonl:0")
    assert list(passes("one")) == [[], [1] * 7]
    done = raysft("export", "store", "--for", "trl", "--to", "endless", "--weight", "large.jsonl:0.001")
    assert done.status == 2 and "--steps" in done.err and not Path("endless").exists()


def test_sources_are_mixed_through_the_files(raysft, two_sources, in_many_files):
    two_sources("large.jsonl:1", "small.jsonl:1")
    raysft("export", "store", "--for", "axolotl", "--to", "out")
    small = {tuple(sample.ids) for sample in open_store("store").samples() if sample.source == "small.jsonl"}
    is_small = [tuple(row["input_ids"]) in small for row in rows_in(Path("out/train"))]
    assert all(10 <= sum(is_small[start : start + 30]) <= 20 for start in range(0, 91, 30))


def fill_of(folder, trainer, length, multiple=1):
    sizes = []
    for row in rows_in(Path(folder, "train")):
        starts = row.get("seq_start_id", ())
        if starts:
            assert all((start - index) % multiple == 0 for index, start in enumerate([*starts, len(row["input_ids"])]))
        sizes.append(len(row["input_ids"]) - len(starts))
    assert max(sizes) <= length
    return sum(sizes) / len(sizes) / length


@pytest.mark.parametrize("trainer, workers", [("trl", 1), ("megatron", 1), ("megatron", 4)])
def test_unfolded_trees_fill_their_packs(raysft, prepared, trainer, workers):
    write_jsonl(Path("trees.jsonl"), random_trees(random.Random(1), 300))
    prepared("trees.jsonl", layout="tree", max_length=256)
    done = raysft("export", "store", "--for", trainer, "--to", "out", "--context-parallel", workers)
    fill = fill_of("out", trainer, 256, 2 * workers if workers > 1 else 1)
    assert fill >= 0.97 and f"{fill:.1%} full" in done.err


def test_real_trees_fill_their_packs(raysft, prepared, shared):
    store = prepared(str(shared / "data/en_100_tree.jsonl"), model=SMOLLM, layout="tree", max_length=2048)
    raysft("export", "store", "--for", "megatron", "--to", "out", "--context-parallel", 8)
    assert fill_of("out", "megatron", 2048, 16) >= 0.97
    assert taught_in(Path("out/train"), "megatron") == taught_by(store.samples())


def test_samples_that_cannot_fill_a_pack_get_a_length_that_they_can(raysft, prepared):
    sizes = random.Random(0).choices(range(90, 125), k=900)
    write_jsonl(Path("a.jsonl"), [{"input_ids": [5] * size, "labels": [-100] + [5] * (size - 1)} for size in sizes])
    prepared("a.jsonl", max_length=160)
    note = raysft("export", "store", "--for", "trl", "--to", "short").err
    length = int(note.partition("--pack-length ")[2].partition(".")[0])
    raysft("export", "store", "--for", "trl", "--to", "long", "--pack-length", length)
    assert fill_of("short", "trl", 160) < 0.97 <= fill_of("long", "trl", length)
    assert raysft("export", "store", "--for", "trl", "--to", "none", "--pack-length", 20).status == 2


@given(st.lists(st.integers(1, 40), min_size=1, max_size=80))
def test_every_sample_is_in_one_bin_that_holds_it(lengths):
    for bins in (full_bins(lengths, 40), _bins_by_subset_sum(lengths, 40)):
        assert sorted(index for indices in bins for index in indices) == list(range(len(lengths)))
        assert max(sum(lengths[index] for index in indices) for indices in bins) <= 40


def test_sums_fill_packs_that_best_fit_does_not():
    lengths = random.Random(0).choices(range(550, 850), k=3000)
    needed = sum(lengths) / 4096
    assert needed / len(best_fit_decreasing(lengths, 4096)) < 0.97 <= needed / len(full_bins(lengths, 4096))


PAIR = {"prompt": "q", "chosen": "good", "rejected": "bad"}
HALF = {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a", "weight": 0.5}]}
NUMBERED = {"input_ids": [5, 6, 7], "labels": [-100, 6, 7], "fields": {"reward": 2}}


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize(
    "record, keys, named",
    [(PAIR, {"objective": "preference"}, "groups"), (HALF, {}, "weights"), (NUMBERED, {}, "(reward)")],
)
def test_what_a_trainer_cannot_carry_is_refused_by_name(raysft, prepared, trainer, record, keys, named):
    store = prepared(write_jsonl(Path("a.jsonl"), [record]), **keys)
    done = raysft("export", "store", "--for", trainer, "--to", "out")
    if (trainer, named) == ("verl", "weights"):
        assert taught_in(Path("out/train"), "verl") == taught_by(store.samples())
    else:
        assert done.status == 1 and named in done.err and not done.out and not Path("out").exists()


def test_a_turn_that_a_tree_trains_once_for_each_branch_is_no_fractional_weight(raysft, prepared):
    store = prepared(
        write_jsonl(Path("a.jsonl"), random_trees(random.Random(0), 3)), layout="tree", shared_turns="per_path"
    )
    assert max(pack.run_weight.max() for pack in store.packs()) > 1
    raysft("export", "store", "--for", "megatron", "--to", "out")
    assert taught_in(Path("out/train"), "megatron") == taught_by(store.samples())


@pytest.mark.parametrize("trainer", ["trl", "llama-factory"])
def test_a_second_run_writes_only_what_is_missing(raysft, stores, in_many_files, monkeypatch, trainer):
    arguments = ["export", stores["trees"].path, "--for", trainer, "--to"]
    whole = raysft(*arguments, "whole")
    rows = job._row_groups
    calls = []

    def failing(*row_arguments):
        calls.append(row_arguments)
        if len(calls) == 6:
            raise OSError("the disk is away")
        return rows(*row_arguments)

    monkeypatch.setattr(job, "_row_groups", failing)
    assert raysft(*arguments, "out").status == 1 and not Path("out/README.md").exists()
    cut, kept, *_ = sorted(Path("out/train").glob("part-*"))
    cut.write_bytes(cut.read_bytes()[:-9])
    Path(f"{kept}.{'0' * 32}.partial").write_text("of a killed task")
    inode = kept.stat().st_ino
    again = raysft(*arguments, "out", "--overwrite")
    assert contents("out") == contents("whole") and kept.stat().st_ino == inode
    assert again.err.endswith(whole.err.replace("/whole/", "/out/"))


@pytest.mark.parametrize("damaged", ["train/part-*", ".raysft/train-*", ".raysft/export.json", "tokenizer/*"])
def test_a_file_that_is_damaged_and_keeps_its_size_is_written_again(raysft, stores, in_many_files, damaged):
    arguments = ["export", stores["trees"].path, "--for", "trl", "--to", "out"]
    first = raysft(*arguments)
    whole = contents("out")
    kept = max(Path("out/train").glob("part-*"))
    inode = kept.stat().st_ino
    file = min(Path("out").glob(damaged))
    data = bytearray(file.read_bytes())
    position = 10
    if "train-" in damaged:  # in a receipt, change a digit of a count
        position = data.index(b'"rows":') + 7
    data[position] ^= 1
    file.write_bytes(data)
    again = raysft(*arguments)
    assert contents("out") == whole and kept.stat().st_ino == inode
    assert again.err.endswith(first.err)


def test_a_receipt_of_an_earlier_raysft_is_not_misread(raysft, stores):
    arguments = ["export", stores["flat"].path, "--for", "trl", "--to", "out"]
    first = raysft(*arguments)
    whole = contents("out")
    [receipt] = Path("out/.raysft").glob("train-*")
    receipt.write_text('{"counts":{"rows":1},"seal":"0123456789abcdef0123456789abcdef"}')
    again = raysft(*arguments)
    assert contents("out") == whole
    assert again.err == first.err


def test_only_an_export_s_own_files_are_ever_replaced(raysft, prepared):
    write_jsonl(Path("data/a.jsonl"), random_chats(random.Random(0), 9))
    prepared("data")
    Path("notes").mkdir()
    Path("notes/README.md").write_text("mine")
    before = contents(".")
    for to in ("notes", "store", "store/train/more", "data/export", "data/a.jsonl", "out.parquet", "-"):
        assert raysft("export", "store", "--for", "trl", "--to", to, "--overwrite").status == 2
    assert contents(".") == before

    raysft("export", "store", "--for", "verl", "--to", "out")
    Path("out/LICENSE").write_text("mine")
    Path("out/README.md").write_text("edited")
    assert raysft("export", "store", "--for", "verl", "--to", "out").status == 0
    for other in (["trl"], ["verl", "--seed", 1]):
        done = raysft("export", "store", "--to", "out", "--for", *other)
        assert done.status == 2 and "--overwrite" in done.err
    assert Path("out/README.md").read_text() == "edited"
    raysft("export", "store", "--for", "trl", "--to", "out", "--overwrite")
    raysft("export", "store", "--for", "trl", "--to", "fresh")
    assert contents("out") == contents("fresh") | {"LICENSE": b"mine"}


@pytest.mark.parametrize("flags", ["--for trl --side eval", "--for trl --global-batch 4", "--context-parallel 2"])
def test_a_flag_that_would_do_nothing_is_refused(raysft, stores, flags):
    done = raysft("export", stores["flat"].path, "--to", "out", *flags.split())
    assert done.status == 2 and flags.split()[-2] in done.err


def test_a_small_export_imports_neither_ray_nor_torch(stores, tmp_path):
    job = [ROOT / "jobs/export.py", stores["flat"].path, "--for", "verl", "--to", tmp_path / "out"]
    done = subprocess.run([sys.executable, "-X", "importtime", *job], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "pyarrow" in imported and not imported & {"ray", "torch", "datasets", "pandas"}


def test_ray_writes_the_same_folder(raysft, stores, in_many_files, cluster, monkeypatch):
    arguments = ["export", stores["trees"].path, "--for", "megatron", "--to"]
    monkeypatch.setattr(job, "_GROUP_TOKENS", 1 << 17)  # as in the workers
    with monkeypatch.context() as here:
        here.setattr("ray.is_initialized", lambda: False)
        raysft(*arguments, "here")
    monkeypatch.setattr(job, "_row_groups", None)  # only the workers can do the work now
    assert raysft(*arguments, "on-ray", "--address", cluster).status == 0
    assert contents("on-ray") == contents("here")
