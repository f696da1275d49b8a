import gzip
import io
import os
import random
import re
import stat
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from raysft import files
from raysft.cluster.checks import check_writable
from raysft.errors import RaysftError, UsageError
from raysft.files import failures
from tests.cluster.servers import KEY, SECRET, free_ports, until

DATA = random.Random(0).randbytes(3_000_000)


@pytest.fixture(params=["local", "memory", "s3"])
def folder(request, tmp_path):
    name = f"{uuid.uuid4().hex}/a folder"
    if request.param == "s3":
        return request.getfixturevalue("s3").url(name)
    return str(tmp_path / name) if request.param == "local" else f"memory://{name}"


@pytest.fixture
def web():
    """An HTTP server for `files`, which notes each request, and answers with `failures` first."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def do_HEAD(self):
            status, body, headers = server.answer(self.path.partition("?")[0])
            if status == 200 and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
                start, end = int(wanted[1]), min(int(wanted[2]), len(body) - 1)
                headers["Content-Range"] = f"bytes {start}-{end}/{len(body)}"
                status, body = 206, body[start : end + 1]
            if self.command == "GET":
                server.sent.append(len(body))
            self.send_response(status)
            for name, value in {"Content-Length": len(body), "Accept-Ranges": "bytes", **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            return body

        def log_message(self, *arguments):
            pass

    def answer(path):
        if server.failures:
            return server.failures.pop(), b"", {}
        if path not in server.files:
            return 404, b"", {}
        return 200, server.files[path], {"ETag": f'"{hash(server.files[path])}"'}

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.sent, server.failures, server.answer = {"/data": DATA}, [], [], answer
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_every_file_system_writes_lists_reads_and_deletes_alike(folder):
    names = ["100% #1 数据.bin", "deep/er/two.bin", "empty"]
    first, second, empty = (files.join(folder, name) for name in names)
    assert files.list_files(folder) == {}
    files.write_bytes(first, b"old")
    files.write_bytes(first, DATA)
    files.write_bytes(empty, b"")
    with files.open_write(second) as file:
        file.write(b"ab")
        file.write(b"cd")

    listed = files.list_files(folder)
    assert {name: found.size for name, found in listed.items()} == dict(zip(names, [len(DATA), 4, 0], strict=True))
    assert list(files.list_files(folder, recursive=False)) == [names[0], names[2]]
    assert files.info(folder).is_folder
    assert files.read_bytes(listed[names[1]].location) == b"abcd"
    assert files.read_bytes(first, 1000, 10) == DATA[1000:1010]
    assert files.read_bytes(second, 3, 10) == b"d"
    assert files.read_bytes(empty) == b""

    files.delete(first)
    files.delete(first)
    assert files.info(first) is None
    for read in (files.read_bytes, files.open_read):
        with pytest.raises(FileNotFoundError) as caught:
            read(first)
        assert SECRET not in str(caught.value)


def test_an_open_file_seeks_and_reads_like_one_in_memory(folder):
    location = files.join(folder, "data")
    files.write_bytes(location, DATA)
    chance, twin = random.Random(1), io.BytesIO(DATA)
    with files.open_read(location) as file:
        assert file.size() == len(DATA)
        for _ in range(150):
            if chance.random() < 0.2:
                at = chance.choice([chance.randrange(len(DATA)), max(0, twin.tell() - 50), len(DATA) - 5])
                assert file.seek(at) == twin.seek(at)
            size = chance.choice([0, 1, 100, 70_000])
            assert file.read(size) == twin.read(size)
        assert file.read() == twin.read()


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_a_write_that_is_cut_short_leaves_the_old_file_and_nothing_else(folder, failure):
    location = files.join(folder, "file")
    files.write_bytes(location, b"old")
    with pytest.raises(failure), files.open_write(location) as file:
        file.write(DATA)
        assert files.read_bytes(location) == b"old"
        raise failure
    assert files.read_bytes(location) == b"old"
    assert list(files.list_files(folder)) == ["file"]


def test_a_file_of_many_parts_reaches_s3_whole(s3):
    with files.open_write(s3.url("large")) as file:
        for _ in range(8):
            file.write(DATA)
    assert files.read_bytes(s3.url("large")) == DATA * 8


def test_a_pipe_and_a_link_are_written_through_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        heard = pool.submit((tmp_path / "pipe").read_bytes)
        files.write_bytes(str(tmp_path / "pipe"), b"hello")
    assert heard.result() == b"hello"
    assert stat.S_ISFIFO((tmp_path / "pipe").stat().st_mode)
    (tmp_path / "link").symlink_to(tmp_path / "target")
    files.write_bytes(str(tmp_path / "link"), b"hello")
    assert (tmp_path / "target").read_bytes() == b"hello"


def test_a_range_fetches_only_its_bytes(web):
    assert files.read_bytes(f"{web.url}/data", 2_000_000, 500) == DATA[2_000_000:2_000_500]
    with files.open_read(f"{web.url}/data") as file:
        file.seek(1_000_000)
        assert file.read(300) == DATA[1_000_000:1_000_300]
    assert web.sent == [500, 300]


def test_a_stream_of_small_reads_makes_few_requests(web):
    web.files["/data.gz"] = gzip.compress(DATA, 1)
    with files.open_read(f"{web.url}/data.gz") as file:
        assert gzip.GzipFile(fileobj=file).read() == DATA
    assert sum(web.sent) == len(web.files["/data.gz"])
    assert len(web.sent) < 30


def test_a_changed_file_of_the_same_size_is_told_apart_without_a_time(web):
    before = files.info(f"{web.url}/data")
    assert files.info(f"{web.url}/data") == before
    web.files["/data"] = DATA[::-1]
    assert files.info(f"{web.url}/data").modified_ns != before.modified_ns


def test_a_busy_server_is_retried_and_never_taken_for_a_missing_file(web):
    web.failures += [503] * 4
    assert files.info(f"{web.url}/data").size == len(DATA)
    assert files.info(f"{web.url}/absent") is None
    web.failures += [403] * 2
    with pytest.raises(files.StorageError, match="credentials") as caught:
        files.info(f"{web.url}/data?token=hush-hush")
    assert "hush" not in str(caught.value)


def test_reads_and_writes_outlast_a_stopped_server_and_say_so(s3, capsys):
    files.write_bytes(s3.url("outage/old"), DATA)
    said = []
    with files.open_read(s3.url("outage/old")) as file, ThreadPoolExecutor() as pool:
        start = file.read(1000)
        s3.stop()
        try:
            rest = pool.submit(file.read)
            written = pool.submit(files.write_bytes, s3.url("outage/new"), DATA)
            listed = pool.submit(files.list_files, s3.url("outage"))
            until(lambda: said.append(capsys.readouterr().err) or "".join(said).count("Waiting") >= 3, "the notices")
        finally:
            s3.start()
        assert start + rest.result() == DATA
    written.result()
    assert files.read_bytes(s3.url("outage/new")) == DATA
    assert "old" in listed.result()
    assert "Waiting for the server of s3://bucket" in "".join(said)


def test_patience_counts_from_the_first_failure_and_not_from_the_start_of_an_upload(monkeypatch):
    from fsspec.implementations.memory import MemoryFile

    clock, write = [1.0], MemoryFile.write

    def failing_late(file, data):
        if clock[0] < 2:
            clock[0] += 3600
            raise ConnectionResetError("after an hour")
        return write(file, data)

    monkeypatch.setattr(MemoryFile, "write", failing_late)
    monkeypatch.setattr(failures, "time", SimpleNamespace(monotonic=lambda: clock[0], sleep=lambda seconds: None))
    files.write_bytes("memory://slow/file", DATA)
    assert clock[0] > 3600 and files.read_bytes("memory://slow/file") == DATA


def test_a_server_that_never_answers_is_an_error_without_credentials(monkeypatch):
    monkeypatch.setenv("RAYSFT_RETRY_SECONDS", "0.3")
    location = f"s3://{KEY}:{SECRET}@bucket/file?endpoint_override=127.0.0.1:{free_ports(1)[0]}&scheme=http"
    with pytest.raises(files.StorageError, match=r"s3://bucket/file.*did not answer") as caught:
        files.read_bytes(location)
    assert not isinstance(caught.value, OSError)
    assert KEY not in str(caught.value) and SECRET not in str(caught.value)


def test_a_wrong_secret_is_refused_without_being_shown(s3):
    if not s3.weed:
        pytest.skip("moto accepts any credentials")
    with pytest.raises(files.StorageError, match="Check the credentials") as caught:
        check_writable(s3.url("store", secret="not-the-secret"))
    assert "not-the-secret" not in str(caught.value)


def test_a_target_that_cannot_be_written_is_named_with_the_cause(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(RaysftError, match="is a file"):
        check_writable(str(tmp_path / "file"))
    with pytest.raises(RaysftError, match=rf"cannot (write|read) {tmp_path}/file/store: Not a directory"):
        check_writable(str(tmp_path / "file" / "store"))
    check_writable(str(tmp_path / "new" / "store"))
    assert os.listdir(tmp_path) == ["file"]


def test_an_unknown_scheme_is_a_usage_error():
    with pytest.raises(UsageError, match="fsspec package for nope://"):
        files.info("nope://bucket/file")


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("s3://key:se/cr+et@bucket/a.jsonl", "s3://bucket/a.jsonl"),
        ("s3://key:123/456@bucket/a", "s3://bucket/a"),
        ("https://user:p@ss@host/a", "https://host/a"),
        ("https://token@host/a", "https://host/a"),
        ("https://host/a?X-Amz-Signature=abc&X-Amz-Credential=def", "https://host/a"),
        ("cannot read s3://b/a?secret_key=abc&scheme=http: no.", "cannot read s3://b/a?scheme=http: no."),
        ("'az://c/part-?.jsonl?sig=abc' and s3://k:s@b", "'az://c/part-?.jsonl' and s3://b"),
        ("http://host:9000/a@b", None),
        ("hf://datasets/org/name@main/a.jsonl", None),
        ("abfss://container@account.dfs.core.windows.net/a", None),
        ("/data/me@home/a?key=1", None),
    ],
)
def test_credentials_are_taken_out_of_urls_and_nothing_else_is(given, shown):
    assert files.redact(given) == (shown or given)


def test_names_are_joined_before_a_query_and_after_a_wildcard():
    assert files.join("s3://b/x/?scheme=http", "a", "b") == "s3://b/x/a/b?scheme=http"
    assert files.join("s3://b/x?", "a") == "s3://b/x?/a"
    assert files.locate("file:///data/a%20b") == "/data/a b"
