"""A store with images: where they may come from, and all that a store of text has."""

import os
import shutil
import tracemalloc
from pathlib import Path

import pytest

import raysft
from raysft.cli.main import main
from raysft.errors import RaysftError
from raysft.inspecting.diff.findings import diff_findings
from raysft.inspecting.report.page import report_html
from raysft.loading.dealing import measure
from raysft.preparing.images import SplitImages
from raysft.store.reader import read_shard
from raysft.store.verify import faults
from tests.images.families import encoded, picture
from tests.images.test_records import PNG, reasons, shown
from tests.support import chat, read_jsonl, write_jsonl

QUESTIONS = [
    chat(f"What is {word}?", "A river.", image=f"{index % 4}.png") for index, word in enumerate("abcdefghijklmnop")
]


def test_a_changed_or_a_mended_image_redoes_its_split_and_no_other(prepare, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(
        tmp_path / "data/a.jsonl", [chat("What?", "One.", image="../0.png"), chat("What?", "No.", image="../late.png")]
    )
    write_jsonl(tmp_path / "data/b.jsonl", [chat("What?", "Two.", image="../1.png")])
    first = prepare(tmp_path / "data", dedup=True)
    assert prepare(tmp_path / "data", dedup=True).manifest == first.manifest and "up to date" in capsys.readouterr().err
    for name, number in (("0.png", 2), ("late.png", 3)):
        picture(number).save(tmp_path / name)
        store = prepare(tmp_path / "data", dedup=True)
        assert "Tokenized 1 splits, and kept 1" in capsys.readouterr().err
    assert sorted(text.partition("[")[2][0] for text in shown(store)) == ["1", "2", "3"]
    assert store.fingerprint == prepare(tmp_path / "data", dedup=True, out=tmp_path / "fresh").fingerprint
    assert len(list((tmp_path / "store/images").glob("*/*"))) == 3 and not list(faults(store))
    prepare(tmp_path / "data", dedup=True)
    assert "up to date" in capsys.readouterr().err


def test_verify_and_the_loader_find_a_damaged_image(prepare, tmp_path):
    store = prepare(QUESTIONS[:1])
    [file] = (tmp_path / "store/images").glob("*/*")
    file.write_bytes(encoded(picture(1)))
    assert [fault.partition(":")[0] for fault in faults(store)] == [os.path.relpath(file, store.path)]
    with pytest.raises(RaysftError, match="its checksum is wrong"):
        list(raysft.Batches(store, 1))


@pytest.mark.parametrize("damage", [os.remove, lambda file: file.write_bytes(bytes(file.stat().st_size))])
def test_an_image_that_the_store_has_lost_is_made_again_and_no_other_split_is(prepare, tmp_path, capsys, damage):
    for number in range(2):
        write_jsonl(tmp_path / f"data/{number}.jsonl", QUESTIONS[number : number + 1])
    source = {"image_root": str(tmp_path)}
    first = prepare(tmp_path / "data", source)
    damage(min((tmp_path / "store/images").glob("*/*")))
    assert list(faults(first))
    store = prepare(tmp_path / "data", source)
    assert "Tokenized 1 splits, and kept 1" in capsys.readouterr().err
    assert not list(faults(store)) and store.fingerprint == first.fingerprint

    for file in (tmp_path / "store/images").glob("*/*"):
        file.touch()
    prepare(tmp_path / "data", source)
    assert "up to date" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "store/images")
    assert not list(faults(prepare(tmp_path / "data", source)))


def test_a_store_of_other_rules_that_has_lost_an_image_is_not_called_whole(prepare, tmp_path, monkeypatch):
    revision = prepare(QUESTIONS[:1]).manifest.revision
    monkeypatch.setattr("raysft.preparing.plan.revision_of", lambda recipe: revision + 1)
    prepare(tmp_path / "rows.jsonl")
    shutil.rmtree(tmp_path / "store/images")
    with pytest.raises(RaysftError, match=r"has lost 1 image.*--overwrite"):
        prepare(tmp_path / "rows.jsonl")
    assert not list(faults(prepare(tmp_path / "rows.jsonl", overwrite=True)))


def test_memory_does_not_grow_with_the_images_of_a_split(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr("raysft.preparing.images._READERS", 2)
    large = encoded(picture(0), "JPEG") + bytes(500_000)
    for number in range(40):
        (tmp_path / f"{number}.jpg").write_bytes(large + bytes([number]))
    prepare(QUESTIONS[:1])  # what is loaded once is not measured

    def peak(count):
        tracemalloc.start()
        store = prepare(
            [chat("What?", "No.", image=f"{index}.jpg") for index in range(count)], out=tmp_path / str(count)
        )
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert [shard.images for shard in store.shards()] == [count]
        return most

    assert peak(40) - peak(4) < 6 * len(large)


def test_an_image_that_changes_before_it_is_stored_stops_the_run(prepare, tmp_path, monkeypatch):
    store_images = SplitImages.store

    def after_a_change(*arguments):
        picture(3).save(tmp_path / "0.png")
        store_images(*arguments)

    monkeypatch.setattr(SplitImages, "store", after_a_change)
    with pytest.raises(RaysftError, match=r"0\.png changed while it was read"):
        prepare(QUESTIONS[:1])
    assert shown(prepare(QUESTIONS[:1]))[0].count("[3]") == 1


@pytest.mark.parametrize("dedup", [True, "near"])
def test_duplicates_go_by_what_an_image_holds(prepare, tmp_path, dedup):
    (tmp_path / "copy.png").write_bytes((tmp_path / "0.png").read_bytes())
    text = "Please tell me about the weather, the mountains and the gardens in this painting of a morning. " * 3
    store = prepare(
        [chat(text, text, image=name) for name in ("0.png", "1.png", "copy.png")], dedup=dedup, max_length=999
    )
    assert reasons(store) == {3: "duplicate"}


def test_a_held_out_picture_is_not_trained_under_another_question(prepare, tmp_path):
    store = prepare(QUESTIONS, eval_fraction=0.5)
    sides = [{sample.images[0].image for sample in store.samples(side)} for side in ("train", "eval")]
    assert all(sides) and not sides[0] & sides[1] and store.counts["kept"] == len(QUESTIONS)
    held_out = write_jsonl(tmp_path / "held.jsonl", [chat("What is a?", "No.", images=["3.png", "1.png"])])
    rows = [QUESTIONS[0], chat("Which?", "No.", images=["2.png", "1.png"])]
    assert reasons(prepare(rows, eval=[held_out], out=tmp_path / "apart")) == {2: "eval_prompt"}


@pytest.mark.parametrize("layout", ["flat", "tree"])
def test_records_on_one_image_share_a_pack_and_its_patches_count_as_work(prepare, layout):
    rows = [chat(f"{'What is ' * (index // 4)}{index}?<image>", "No.", image=f"{index % 4}.png") for index in range(16)]
    store = prepare(rows, layout=layout, max_length=160)
    images = [{span.image for member in pack.members for span in member.images} for pack in store.packs()]
    assert sum(map(len, images)) == 4 < len(rows) and len(images) > 1
    table = read_shard(store.path, store.shards()[0])
    ids = list(range(len(images)))
    assert all(measure(table, ids).work > measure(table.drop_columns("patches"), ids).work)


def test_a_long_chat_s_windows_keep_their_own_images_and_no_image_is_cut(prepare, tmp_path):
    turns = [text for index in range(8) for text in (f"<image>Number {index}?", f"It is {index % 4}.")]
    row = chat(*turns, images=[f"{index % 4}.png" for index in range(8)])
    store = prepare([row], max_length=130)
    texts = shown(store)
    assert len(texts) > 1 and sum(len(sample.targets) for sample in store.samples()) == 8
    assert all(
        text.count(f"[{index % 4}]<|vision_end|>Number {index}?") == text.count(f"Number {index}?")
        for text in texts
        for index in range(8)
    )
    whole = next(prepare([row], max_length=999, out=tmp_path / "whole").samples())
    cut = next(
        prepare([row], max_length=whole.images[2].start + 2, overflow="truncate", out=tmp_path / "cut").samples()
    )
    assert list(cut.images) == whole.images[:2] and cut.length == whole.images[2].start


def test_everything_but_the_image_is_trained_under_train_on_all(prepare):
    sample = next(prepare(QUESTIONS[:1], train_on="all").samples())
    [(start, end, _, _)] = sample.images
    assert (sample.weights() == 0).nonzero()[0].tolist() == [0, *range(start, end)]


def test_splits_are_sized_by_their_images(prepare, tmp_path):
    for index in range(64):
        (tmp_path / f"{index}.png").write_bytes(PNG)
    rows = [chat("What?", "A river.", image=f"{index}.png") for index in range(64)]
    store = prepare(rows, split_bytes=500_000)
    assert len(store.shards()) >= 8 and store.counts["kept"] == 64
    plain = [chat("What?", "A river.", note=f"{index}-png") for index in range(64)]
    assert len(prepare(plain, split_bytes=500_000, out=tmp_path / "plain").shards()) == 1


def test_inspect_the_report_and_an_export_show_the_image(prepare, tmp_path, capsys):
    store = prepare(QUESTIONS[:1])
    [(start, end, image, _)] = next(store.samples()).images
    for target in ([store.path], [tmp_path / "rows.jsonl", "--model", store.model]):
        main(["inspect", *map(str, target)])
        assert f"⟪image {image.name[:8]}, 12×9, {end - start} tokens from position {start}⟫" in capsys.readouterr().out
    assert '<img src="data:image/webp;base64,' in report_html(store)
    main(["export", store.path, "--to", str(tmp_path / "out.jsonl")])
    [row] = read_jsonl(tmp_path / "out.jsonl")
    assert [Path(store.path, name).read_bytes() for name in row["images"]] == [PNG]
    assert row["input_ids"].count(1) == end - start


def test_a_cluster_makes_the_same_store(prepare, cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Only the driver's working folder allows these, and the workers have another.
    rows = [row | {"image": f"../{row['image']}"} for row in QUESTIONS * 2]
    write_jsonl(tmp_path / "data/rows.jsonl", rows)
    here = prepare("data/rows.jsonl", split_bytes=100_000)
    assert here.counts["kept"] == len(rows)
    keys = {"model": here.model, "max_length": 256, "split_bytes": 100_000, "address": cluster}
    there = raysft.prepare(sources=["data/rows.jsonl"], out="there", **keys)
    assert there.fingerprint == here.fingerprint and not list(faults(there))


def test_convert_messages_embeds_images_and_an_export_for_a_trainer_refuses_them(prepare, tmp_path, capsys):
    rows = [chat("See <image> and<image>\n\nsay.", "A river.", images=["0.png", "1.png"]), chat("What?", "No.")]
    store = prepare(rows)
    convert = ["convert", "messages", str(tmp_path / "rows.jsonl"), "--to"]
    main([*convert, str(tmp_path / "far/out.jsonl")])
    assert shown(prepare(tmp_path / "far/out.jsonl", out=tmp_path / "again")) == shown(store)
    assert "data:image/png;base64," in (tmp_path / "far/out.jsonl").read_text()
    refused = {
        "a .jsonl file": [*convert, str(tmp_path / "out.parquet")],
        "the store has images": ["export", store.path, "--for", "trl", "--to", str(tmp_path / "trl")],
    }
    for message, arguments in refused.items():
        with pytest.raises(SystemExit, match="1"):
            main(arguments)
        assert message in capsys.readouterr().err


def test_diff_tells_records_apart_by_their_images(prepare, tmp_path):
    rows = [chat("What?", "A river.", image=f"{number}.png") for number in range(3)]
    old = prepare(rows, out=tmp_path / "old")
    picture(7).resize(picture(0).size).save(tmp_path / "0.png")
    findings = diff_findings(old, prepare([rows[0], rows[2], rows[1]], layout="tree"))
    assert findings["records"] == {"same": 2, "added": 0, "removed": 0, "changed": 1}
    assert [(example["line"], example["summary"]) for example in findings["examples"]["changed"]] == [
        (1, ["its images differ"])
    ]
