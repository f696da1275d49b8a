"""The folders that a record's images may come from. Every file here is one that the test makes."""

import io
import json
import shutil
import tarfile

import pytest

from raysft.errors import Reject
from raysft.images.reach import Reach
from tests.images.families import picture
from tests.images.test_records import reasons, shown
from tests.support import chat, write_jsonl


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """The data's folder, the working folder and one that is neither. Each has its own picture as a.png."""
    paths = [tmp_path / name for name in ("data", "work", "data-private")]
    for number, folder in enumerate(paths):
        folder.mkdir()
        picture(number).save(folder / "a.png")
    monkeypatch.chdir(paths[1])
    monkeypatch.setenv("HOME", str(paths[2]))
    (paths[0] / "linked.png").symlink_to(paths[2] / "a.png")
    (paths[0] / "linked").symlink_to(paths[2])
    return paths


def rows_on(paths):
    return [chat(f"What is {number}?", "A river.", image=str(path)) for number, path in enumerate(paths)]


def numbers(store):
    return [int(text.partition("[")[2][0]) for text in shown(store)]


def test_a_path_outside_is_refused_by_line_and_image_root_allows_it(prepare, folders, tmp_path):
    data, _, private = folders
    outside = [
        private / "a.png",
        "../data-private/a.png",
        "..\\data-private\\a.png",
        "b/../../data-private/a.png",
        f"{data}/../data-private/a.png",
        f"file://{private}/a.png",
        f"FILE://localhost{data}/%2e%2e/data-private/a.png",
        f"file:{private}/a.png",
        "~/a.png",
        "linked.png",
        "linked/a.png",
    ]
    file = write_jsonl(data / "rows.jsonl", rows_on([*outside, private / "gone.png", data / "a.png"]))
    store = prepare(file)
    assert reasons(store) == dict.fromkeys(range(1, len(outside) + 2), "image_not_allowed")
    assert all("image_root" in entry["detail"] for entry in store.rejects())
    assert [path.read_bytes() for path in tmp_path.glob("store/images/*/*")] == [(data / "a.png").read_bytes()]

    store = prepare(file, {"image_root": str(private)})
    assert numbers(store) == [2] * len(outside) + [0] and reasons(store) == {len(outside) + 1: "missing_image"}
    assert len(list(tmp_path.glob("store/work/*.images"))) == len(store.shards())


def test_ordinary_paths_need_no_option(prepare, folders, tmp_path):
    data, work, _ = folders
    (data / "same.png").symlink_to("a.png")
    (data / "mine").symlink_to(work)
    inside = ["a.png", data / "a.png", f"file://{data}/a.png", "../data/a.png", "same.png"]
    in_work = [work / "a.png", "../work/a.png", "mine/a.png"]
    write_jsonl(data / "rows.jsonl", rows_on(inside + in_work))
    (tmp_path / "shortcut").symlink_to(data)
    for folder in (data, "../data", tmp_path / "shortcut", f"file://{data}"):
        assert numbers(prepare(f"{folder}/rows.jsonl")) == [0] * len(inside) + [1] * len(in_work)

    write_jsonl(data / "absolute.jsonl", rows_on([data / "a.png"]))
    (work / "link.jsonl").symlink_to(data / "absolute.jsonl")
    assert numbers(prepare("link.jsonl")) == [0]


def test_an_image_that_image_root_lacks_is_not_taken_from_beside_the_data(prepare, folders):
    data, _, private = folders
    picture(3).save(data / "b.png")
    store = prepare(write_jsonl(data / "rows.jsonl", rows_on(["a.png", "b.png"])), {"image_root": str(private)})
    assert numbers(store) == [2] and reasons(store) == {2: "missing_image"}


def test_a_data_set_in_the_hub_s_cache_is_read_and_its_links_lead_nowhere_else(prepare, folders, tmp_path):
    repository = tmp_path / "hub/datasets--someone--pictures"
    snapshot = repository / "snapshots/0123abcd"
    for folder in (repository / "blobs", snapshot / "images", tmp_path / "hub/blobs/ab"):
        folder.mkdir(parents=True)
    rows = rows_on(["images/own.png", "images/shared.png", "images/outside.png"])
    write_jsonl(repository / "blobs/rows", rows)
    picture(0).save(repository / "blobs/own", "PNG")
    picture(1).save(tmp_path / "hub/blobs/ab/abcd", "PNG")
    (repository / "blobs/shared").symlink_to("../../blobs/ab/abcd")
    (repository / "blobs/outside").symlink_to(folders[2] / "a.png")
    (snapshot / "rows.jsonl").symlink_to("../../blobs/rows")
    for name in ("own", "shared", "outside"):
        (snapshot / f"images/{name}.png").symlink_to(f"../../../blobs/{name}")

    local_rows = write_jsonl(folders[0] / "rows.jsonl", rows)
    for store in (prepare(snapshot / "rows.jsonl"), prepare(local_rows, {"image_root": str(snapshot)}, out="own")):
        assert numbers(store) == [0, 1] and reasons(store) == {3: "image_not_allowed"}


def test_a_tar_s_records_and_python_s_rows_have_the_same_bounds(prepare, folders):
    data, work, private = folders
    rows = rows_on([private / "a.png", work / "a.png"])
    with tarfile.open(data / "rows.tar", "w") as tar:
        for number, row in enumerate(rows):
            text = json.dumps(row).encode()
            member = tarfile.TarInfo(f"{number}.json")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text))
    for store in (prepare(data / "rows.tar"), prepare(None, {"dataset": rows, "name": "rows"}, out="rows")):
        assert numbers(store) == [1] and reasons(store) == {1: "image_not_allowed"}


def test_a_second_run_follows_a_changed_link_and_another_working_folder(prepare, folders, monkeypatch):
    data, work, private = folders
    file = write_jsonl(data / "rows.jsonl", rows_on(["a.png", "linked.png"]))
    assert numbers(prepare(file)) == [0]
    monkeypatch.chdir(private)
    assert numbers(prepare(file)) == [0, 2]
    monkeypatch.chdir(work)
    assert numbers(prepare(file)) == [0]
    (data / "linked.png").unlink()
    (data / "linked.png").symlink_to(work / "a.png")
    assert numbers(prepare(file)) == [0, 1]


def test_the_same_file_name_in_another_working_folder_has_that_folder_s_images(prepare, folders, monkeypatch):
    data, work, _ = folders
    shutil.copy(write_jsonl(work / "rows.jsonl", rows_on(["a.png"])), data)
    assert numbers(prepare("rows.jsonl")) == [1]
    monkeypatch.chdir(data)
    assert numbers(prepare("rows.jsonl")) == [0]


def test_a_remote_source_names_only_what_its_image_folder_holds(folders):
    data, work, _ = folders
    remote = Reach(None, "s3://bucket/data", None, str(work), [])
    with_root = Reach(None, "s3://bucket/data", str(data), str(work), [])
    assert remote.location("b/./a.png") == "s3://bucket/data/b/a.png"
    assert with_root.location("b/./a.png") == f"{data}/b/a.png"
    assert with_root.location(f"{data}/a.png") == f"{data}/a.png"
    paths = [f"{work}/a.png", "../a.png", "b/../../a.png", "..\\a.png", f"file://{work}/a.png", "~/a.png"]
    refused = [(reach, path) for reach in (remote, with_root) for path in paths]
    for reach, path in [*refused, (remote, "%2e%2e/a.png"), (with_root, "linked.png")]:
        with pytest.raises(Reject, match=r"image_not_allowed.*a remote source"):
            reach.location(path)


def test_a_loop_of_links_hides_no_link_that_leads_outside(prepare, folders):
    data, _, _ = folders
    (data / "loop").symlink_to("loop")
    (data / "past.png").symlink_to("loop/../linked/a.png")
    store = prepare(write_jsonl(data / "rows.jsonl", rows_on(["a.png", "past.png", "loop"])))
    assert numbers(store) == [0] and reasons(store) == {2: "missing_image", 3: "missing_image"}


def test_a_path_leads_into_image_root_from_a_data_folder_that_is_a_link(folders, tmp_path):
    data, work, private = folders
    (work / "shortcut").symlink_to(data)
    reach = Reach(f"{work}/shortcut/rows.jsonl", f"{work}/shortcut", str(tmp_path), str(work), [])
    assert reach.location("../data-private/a.png") == f"{private}/a.png"
    with pytest.raises(Reject, match="is no path"):
        reach.location("\ud83d.png")
