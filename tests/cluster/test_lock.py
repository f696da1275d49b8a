import json
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from raysft import files
from raysft.errors import RaysftError
from raysft.store import lock
from raysft.store.lock import is_lock_file, writer_lock


@pytest.fixture(params=["local", "s3"])
def store(request, tmp_path):
    return str(tmp_path) if request.param == "local" else request.getfixturevalue("s3").url(uuid.uuid4().hex)


def move_to_another_machine(store, held):
    location = files.join(store, held.name)
    owner = json.loads(files.read_bytes(location)) | {"machine": "another", "host": "far"}
    files.write_bytes(location, json.dumps(owner).encode())


def test_a_second_writer_is_refused_and_the_lock_leaves_no_trace(store):
    with writer_lock(store) as held:
        with pytest.raises(RaysftError, match=r"being written by process \d+ on "), writer_lock(store):
            pass
        held.check()
        assert [is_lock_file(name) for name in files.list_files(store)] == [True, True]
    assert files.list_files(store) == {}


def test_writers_that_start_together_never_hold_the_lock_together(store):
    inside, most, start = [], [], threading.Barrier(6)

    def write(name):
        start.wait()
        try:
            with writer_lock(store):
                inside.append(name)
                time.sleep(0.2)
                most.append(len(inside))
                inside.remove(name)
        except RaysftError as error:
            assert "being written" in str(error)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write, range(6)))
    assert set(most) == {1}


def test_the_lock_of_a_killed_process_is_taken_without_waiting(tmp_path, capsys):
    code = "import os, sys; from raysft.store.lock import *\nwith writer_lock(sys.argv[1]): os.kill(os.getpid(), 9)"
    subprocess.run([sys.executable, "-c", code, tmp_path])
    (left,) = tmp_path.iterdir()
    with writer_lock(str(tmp_path)):
        assert not left.exists()
    assert capsys.readouterr().err == ""


def test_a_writer_on_another_machine_keeps_the_lock_while_it_has_a_pulse(store, monkeypatch):
    monkeypatch.setattr(lock, "PULSE_SECONDS", 0.1)
    monkeypatch.setattr(lock, "VOID_SECONDS", 15)
    with writer_lock(store) as held:
        move_to_another_machine(store, held)
        with pytest.raises(RaysftError, match="on far"), writer_lock(store):
            pass
        held.check()


def test_a_silent_writer_loses_the_lock_and_learns_of_it(store, monkeypatch, capsys):
    monkeypatch.setattr(lock, "PULSE_SECONDS", 1000)
    monkeypatch.setattr(lock, "VOID_SECONDS", 0.3)
    with writer_lock(store) as first:
        move_to_another_machine(store, first)
        with writer_lock(store) as second:
            with pytest.raises(RaysftError, match="was lost"):
                first.check()
            second.check()
    assert "Waiting" in capsys.readouterr().err
