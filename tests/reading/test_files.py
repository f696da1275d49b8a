import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry

from raysft.errors import RaysftError, UsageError
from tests.reading.entries import entries, formats, planned, splits
from tests.reading.test_containers import FILES, ROWS
from tests.support import chat, write_jsonl


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [
        "part-10.jsonl",
        "part-2.jsonl",
        "deep/er/c.json",
        ".hidden/d.jsonl",
        "dataset_info.json",
        "notes.txt",
    ]:
        write_jsonl(tmp_path / "data" / name, [chat(name, "ok")])
    return tmp_path


def names(path, **keys):
    return [entry.source for entry in entries(path, **keys)]


def test_a_folder_is_read_at_any_depth_in_natural_order_and_says_what_it_leaves(folder, capsys):
    assert names("data/") == ["data/deep/er/c.json", "data/part-2.jsonl", "data/part-10.jsonl"]
    assert "notes.txt" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("pattern", "wanted"),
    [
        ("data/*.jsonl", ["data/part-2.jsonl", "data/part-10.jsonl"]),
        ("data/part-?.jsonl", ["data/part-2.jsonl"]),
        ("data/part-[!2]*", ["data/part-10.jsonl"]),
        ("**/c.json", ["data/deep/er/c.json"]),
        ("data/de*", ["data/deep/er/c.json"]),
        ("*/notes.*", ["data/notes.txt"]),
    ],
)
def test_a_glob_reads_what_it_matches(folder, pattern, wanted):
    assert names(pattern) == wanted


def test_a_file_whose_name_looks_like_a_glob_is_read(folder):
    assert names(write_jsonl(folder / "a[1].jsonl", [chat("a", "b")])) == [str(folder / "a[1].jsonl")]


def test_a_store_inside_a_source_is_not_read_back(folder):
    for name in ("manifest.json", "rejects.jsonl"):
        write_jsonl(folder / "data/store" / name, [{}])
    assert len(names("data")) == 3
    with pytest.raises(UsageError, match="is a store"):
        names("data/store")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("gone.jsonl", "no such file"),
        ("data/*.csv", "no file matches"),
        ("someone/chats", "hf://datasets/someone/chats"),
    ],
)
def test_a_missing_source_names_the_remedy(folder, path, message):
    with pytest.raises(RaysftError, match=message):
        names(path)


def test_a_test_split_among_training_files_is_named_as_not_trained(tmp_path, capsys):
    for name in ("train-0.jsonl", "test-0.jsonl"):
        write_jsonl(tmp_path / name, [chat("a", "b")])
    planned(tmp_path)
    assert "not trained, as test or validation data: test-0.jsonl" in capsys.readouterr().err


def test_each_file_has_its_own_format(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [chat("a", "b")])
    write_jsonl(tmp_path / "b.jsonl", [{"text": "c"}])
    assert formats(tmp_path) == {"messages", "text"}


def test_a_few_files_are_a_unit_each_and_many_are_grouped_so_that_adding_one_changes_one_group(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(700):
        write_jsonl(tmp_path / f"data/{2 * index}.jsonl", [chat(str(index), "ok")])
        if index == 9:
            assert len(planned("data")[0]) == 10
    before = {split.digest for split in splits("data")}
    assert 2 < len(before) < 20
    assert [entry.record.messages[0].content for entry in entries("data")] == [str(index) for index in range(700)]
    write_jsonl(tmp_path / "data/701.jsonl", [chat("new", "ok")])
    assert len(before - {split.digest for split in splits("data")}) == 1


def test_appending_to_a_large_file_keeps_its_earlier_splits(tmp_path):
    rows = [chat(f"question {index}", "answer") for index in range(200)]
    before = splits(write_jsonl(tmp_path / "a.jsonl", rows[:150]), split_bytes=1000)
    after = splits(write_jsonl(tmp_path / "a.jsonl", rows), split_bytes=1000)
    assert len(before) > 10
    assert [split.digest for split in after[: len(before) - 1]] == [split.digest for split in before[:-1]]


class Hub(MemoryFileSystem):
    protocol = "hf"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("hf://"))


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setitem(_registry, "hf", Hub)
    monkeypatch.setattr(Hub, "store", {})
    monkeypatch.setattr(Hub, "pseudo_dirs", [""])
    files = {"README.md": b"card", ".gitattributes": b"", "data/train-0.parquet": FILES["data.parquet"]}
    files |= {"data/train-1.jsonl.zst": FILES["frames.jsonl.zst"], "data/train-2.jsonl": FILES["plain.jsonl"].encode()}
    Hub().pipe({f"hf://datasets/some/set/{name}": data for name, data in files.items()})


@pytest.mark.parametrize("path", ["hf://datasets/some/set", "hf://datasets/some/set/data/train-*"])
@pytest.mark.parametrize("size", [None, 300])
def test_a_hub_data_set_is_read_by_its_path(hub, path, size):
    results = entries(path, split_bytes=size)
    assert [entry.record.messages[0].content for entry in results] == [row["prompt"] for row in ROWS] * 3
    assert (results[-1].source, results[-1].line) == ("hf://datasets/some/set/data/train-2.jsonl", len(ROWS))


def test_a_file_that_is_named_for_training_is_read_whatever_else_its_name_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train.jsonl", "train_unit_tests.jsonl", "unit_tests.jsonl"):
        write_jsonl(tmp_path / "data" / name, [chat("a", "b")])
    assert sorted(names("data")) == ["data/train.jsonl", "data/train_unit_tests.jsonl"]
