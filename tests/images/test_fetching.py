"""Images on the web, from servers that the tests start on this machine."""

import gc
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from raysft.errors import RaysftError
from raysft.formats.load_recipe import load_recipe
from raysft.images.fetching import download
from raysft.interop.convert_messages import convert_to_messages
from tests.images.test_records import PNG, SHOWN, URI, reasons, shown
from tests.support import chat


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        """A path's replies are sent in turn, and the last one from then on. An endless one goes on a byte at a time."""
        server = self.server
        replies = server.replies.get(self.path, [reply(404)])
        data = replies[min(server.asked.count(self.path), len(replies) - 1)]
        server.asked.append(self.path)
        with suppress(OSError):
            self.wfile.write(data)
            while self.path == "/endless" and not server.is_over.wait(0.01):
                self.wfile.write(b"x")


def reply(status, header="Server: test", body=b""):
    return f"HTTP/1.0 {status} Any\r\n{header}\r\n\r\n".encode("latin-1") + body


@pytest.fixture
def serve():
    servers = []

    def start(replies):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.replies = {"/0.png": [reply(200, body=PNG)], **replies}
        server.asked = []
        server.is_over = threading.Event()
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.is_over.set()
        server.shutdown()
        server.server_close()


def test_a_url_is_fetched_only_from_a_listed_host_even_after_a_redirect(prepare, serve):
    other = serve({})
    redirects = {"/away": f"http://{other.host}/0.png", "/near": "/0.png"}
    listed = serve({path: [reply(302, f"Location: {target}")] for path, target in redirects.items()}).host
    urls = [
        f"{listed}/0.png",
        f"{listed}/near",
        f"{listed}/away",
        f"{other.host}/0.png",
        f"{listed}@{other.host}/0.png",
        f"{listed}/gone",
    ]
    store = prepare([chat("What?", "No.", image=f"http://{url}") for url in urls], images={"fetch": [listed]})
    assert reasons(store) == dict.fromkeys((3, 4, 5), "image_not_allowed") | {6: "missing_image"}
    assert other.asked == [] and store.counts["kept"] == 2


def test_a_reply_that_makes_no_sense_costs_its_record_and_is_not_asked_for_again(prepare, serve, tmp_path):
    replies = {
        "/bracket": reply(302, "Location: http://[/0.png"),
        "/port": reply(302, "Location: http://127.0.0.1:port/0.png"),
        "/bytes": reply(302, "Location: /\xff\xfe"),
        "/nowhere": reply(302),
        "/gzip": reply(200, "Content-Encoding: gzip", PNG),
        "/never": reply(501),
        "/file": reply(302, f"Location: file://{tmp_path}/0.png"),
    }
    server = serve({path: [data] for path, data in replies.items()} | {"/loop": [reply(302, "Location: /loop")]})
    rows = [chat("What?", "A river.", image=f"http://{server.host}{path}") for path in [*replies, "/loop", "/0.png"]]
    store = prepare(rows, images={"fetch": [server.host]})
    assert reasons(store) == dict.fromkeys(range(1, 9), "missing_image") | {7: "image_not_allowed"}
    assert shown(store) == [SHOWN]
    assert {server.asked.count(path) for path in replies} == {server.asked.count("/0.png")}


def test_fetched_images_are_stored_and_converted_and_leave_no_file_behind(prepare, serve, tmp_path, monkeypatch):
    server = serve({})
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    rows = [chat("What?", "A river.", image=f"http://{server.host}/{name}.png") for name in ("0", "gone")]
    keys = {"images": {"fetch": [server.host]}, "max_rejects": 1.0}
    gc.disable()
    try:
        store = prepare(rows, **keys)
        convert_to_messages(
            load_recipe(sources=[tmp_path / "rows.jsonl"], **keys), str(tmp_path / "out.jsonl"), "train", True
        )
        assert not list(tmp_path.glob("temporary/raysft-images-*"))
    finally:
        gc.enable()
    assert shown(store) == [SHOWN] and URI in (tmp_path / "out.jsonl").read_text()


def test_a_failure_that_passes_is_tried_again(serve):
    failures = [reply(522), reply(429), reply(200, f"Content-Length: {len(PNG)}", PNG[:9]), b""]
    server = serve({f"/{number}": [failure, reply(200, body=PNG)] for number, failure in enumerate(failures)})
    for number in range(len(failures)):
        assert download(f"http://{server.host}/{number}", [server.host]) == PNG


@pytest.mark.parametrize(
    ("path", "data", "cause"),
    [
        ("/away", reply(522), "HTTP 522"),
        ("/endless", reply(200), "took over"),
        ("/endless", b"HTTP/1.0 200 Any\r\nServer: ", "took over"),
    ],
)
def test_a_server_that_stays_away_or_never_ends_stops_the_run(prepare, serve, monkeypatch, path, data, cause):
    monkeypatch.setenv("RAYSFT_RETRY_SECONDS", "0")
    if path == "/endless":
        monkeypatch.setattr("raysft.images.fetching._DEADLINE_SECONDS", 0.1)
    server = serve({path: [data]})
    with pytest.raises(RaysftError, match=rf"cannot fetch.*{cause}.*images\.fetch"):
        prepare([chat("What?", "No.", image=f"http://{server.host}{path}")], images={"fetch": [server.host]})


def test_the_body_of_a_redirect_is_not_read(serve):
    server = serve({"/endless": [reply(302, "Location: /0.png")]})
    assert download(f"http://{server.host}/endless", [server.host]) == PNG
