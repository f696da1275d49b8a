"""Let one process at a time write a store or a training run, on any file system that can list what was just written.

A writer puts a file in the folder, its claim, and then lists the claims: it holds the lock if no other writer has one.
While it works it keeps rewriting a second file, its pulse. A claim is void when its process is gone or its pulse has
stopped, and whoever finds it so deletes it; it is never written twice, so a writer that was only slow finds it gone.

A store's readers make claims too, which stop no writer and only keep it from deleting shards.
"""

import os
import random
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Literal, TypedDict

import orjson
import psutil

from raysft import files
from raysft.console import say
from raysft.errors import RaysftError

PULSE_SECONDS = 3.0
VOID_SECONDS = 30.0
"""A claim from another machine is void once its pulse has not changed for so long."""
_PULSE_CHECKS = 30
_RELEASE_SECONDS = 10
_LOCK_FILE = re.compile(r"\.(?P<role>writer|reader)-[0-9a-f]{32}(?P<pulse>\.pulse)?")


class _Owner(TypedDict):
    """A claim's file holds this, as JSON."""

    host: str
    machine: str
    pid: int
    born: int | None


@dataclass(frozen=True)
class Lock:
    store: str
    name: str
    """The name of the claim's file."""

    def check(self) -> None:
        """Raise if another writer has taken over. Call this just before a step that two writers must not both take."""
        with suppress(files.StorageError):
            _write_pulse(self)
        if not _exists(self):
            raise RaysftError(
                f"the lock on {files.redact(self.store)} was lost: this run was silent for {VOID_SECONDS:.0f} s and "
                "another took over, or the folder was deleted. When no other run writes it, run the same command again."
            )


@contextmanager
def writer_lock(store: str) -> Iterator[Lock]:
    """Be the folder's only writer while the block lasts, or raise an error that names the writer that it has."""
    lock = Lock(store, f".writer-{uuid.uuid4().hex}")
    with _holding(lock, acquire=_become_only_writer):
        yield lock


@contextmanager
def reading(store: str) -> Iterator[None]:
    """Keep `prepare` from deleting the store's shards while the block lasts. It does nothing in a read-only store."""
    lock = Lock(store, f".reader-{uuid.uuid4().hex}")
    with ExitStack() as stack:
        with suppress(files.StorageError):
            stack.enter_context(_holding(lock, acquire=_write_claim))
        yield


def living_reader(store: str) -> str | None:
    """Describe a process that reads the store, or return None if there is none. Void claims are deleted."""
    return _first_living_owner(store, "reader")


def is_lock_file(name: str) -> bool:
    """Return whether this name, relative to the store, is that of a claim or a pulse."""
    return _LOCK_FILE.match(name) is not None


@contextmanager
def _holding(lock: Lock, acquire: Callable[[Lock], None]) -> Iterator[None]:
    """Make a claim by calling `acquire`, keep its pulse going in a thread, and delete it afterwards."""
    acquired = threading.Event()
    released = threading.Event()

    def pulse_until_released() -> None:
        while not released.wait(PULSE_SECONDS):
            with suppress(RaysftError, OSError):
                if acquired.is_set() and _exists(lock):
                    _write_pulse(lock)
        with suppress(RaysftError, OSError):
            _delete(lock)

    thread = threading.Thread(target=pulse_until_released, daemon=True)
    thread.start()
    try:
        acquire(lock)
        acquired.set()
        yield
    finally:
        released.set()
        # A server that is away must not hold up the exit: a claim that stays behind is void anyway.
        if thread is not threading.current_thread():
            thread.join(_RELEASE_SECONDS)


def _become_only_writer(lock: Lock) -> None:
    while True:
        writer = _first_living_owner(lock.store, "writer")
        if writer:
            raise RaysftError(
                f"{files.redact(lock.store)} is being written by {writer}. "
                "Wait for that run or stop it, or name another --out."
            )
        _write_claim(lock)
        if _list_claims(lock.store, "writer") == [lock]:
            return
        # Another writer came at the same moment. Each steps back for a random time.
        _delete(lock)
        time.sleep(random.uniform(0.05, 0.5))


def _first_living_owner(store: str, role: Literal["writer", "reader"]) -> str | None:
    """Describe the owner of the first claim that is not void, and delete the void ones before it."""
    for lock in _list_claims(store, role):
        owner = _living_owner(lock)
        if owner:
            return owner
        _delete(lock)
    return None


def _living_owner(lock: Lock) -> str | None:
    """Describe the process that holds a claim, or return None if the claim is void."""
    try:
        owner: _Owner = orjson.loads(_read_or_none(_claim_file(lock)) or b"")
    except ValueError:
        return None
    description = f"process {owner['pid']} on {owner['host']}"
    if owner["machine"] == _machine_id():
        is_alive = _start_time(owner["pid"]) == owner["born"]
    else:
        is_alive = _has_pulse(lock, description)
    return description if is_alive else None


def _has_pulse(lock: Lock, owner: str) -> bool:
    """Watch the pulse for a change, since two machines' clocks cannot be compared."""
    say(f"Waiting for up to {VOID_SECONDS:.0f} s to learn whether {owner} still uses {files.redact(lock.store)}.")
    first_pulse = _read_or_none(_pulse_file(lock))
    for _ in range(_PULSE_CHECKS):
        time.sleep(VOID_SECONDS / _PULSE_CHECKS)
        if _read_or_none(_claim_file(lock)) is None:
            return False
        pulse = _read_or_none(_pulse_file(lock))
        if pulse is not None and pulse != first_pulse:
            return True
    return False


def _claim_file(lock: Lock) -> str:
    return files.join(lock.store, lock.name)


def _pulse_file(lock: Lock) -> str:
    return files.join(lock.store, f"{lock.name}.pulse")


def _list_claims(store: str, role: Literal["writer", "reader"]) -> list[Lock]:
    claims = []
    for name in files.list_files(store, recursive=False):
        match = _LOCK_FILE.fullmatch(name)
        if match and match["role"] == role and not match["pulse"]:
            claims.append(Lock(store, name))
    return claims


def _write_claim(lock: Lock) -> None:
    pid = os.getpid()
    owner = _Owner(host=socket.gethostname(), machine=_machine_id(), pid=pid, born=_start_time(pid))
    files.write_bytes(_claim_file(lock), orjson.dumps(owner))


def _write_pulse(lock: Lock) -> None:
    files.write_bytes(_pulse_file(lock), uuid.uuid4().bytes)


def _exists(lock: Lock) -> bool:
    return files.info(_claim_file(lock)) is not None


def _delete(lock: Lock) -> None:
    files.delete(_pulse_file(lock))
    files.delete(_claim_file(lock))


def _read_or_none(location: str) -> bytes | None:
    try:
        return files.read_bytes(location)
    except FileNotFoundError:
        return None


def _machine_id() -> str:
    """Return an id that two processes share only if each can see the other's pid. Containers may share a host name."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"{file.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return f"{socket.gethostname()} {uuid.getnode()}"


def _start_time(pid: int) -> int | None:
    """Return when a living process began, in seconds after boot. That tells it from a later one with the same pid."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return round(process.create_time() - psutil.boot_time())
    except psutil.Error:
        return None
