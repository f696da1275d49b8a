"""One writer at a time for a store or a run, on any file system that can list what was just written.

A writer puts a claim in the folder, then lists the claims: it holds the lock if its own is the only one. While it
works it rewrites a second file, its pulse. A claim is void when its process is gone or its pulse has stopped, and
whoever finds it so deletes it. A claim is never written twice, so a writer that was only slow finds its own gone.

A store's readers make claims too. Those bar no writer, and only keep it from deleting shards.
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
from typing import Any

import orjson
import psutil

from raysft import files
from raysft.console import say
from raysft.errors import RaysftError

PULSE_SECONDS = 3.0
VOID_SECONDS = 30.0
_NAME = re.compile(r"\.(writer|reader)-[0-9a-f]{32}(\.pulse)?")


def is_lock_file(name: str) -> bool:
    """Whether a file of the store, by its relative name, belongs to the lock."""
    return _NAME.match(name) is not None


@dataclass(frozen=True)
class Lock:
    store: str
    name: str

    def check(self) -> None:
        """Raise if another writer has taken over. Call it just before a step that must not be shared."""
        with suppress(files.StorageError):
            self._beat()
        if files.info(files.join(self.store, self.name)) is None:
            raise RaysftError(
                f"the lock on {files.redact(self.store)} was lost: this run was silent for {VOID_SECONDS:.0f} s and "
                "another took over, or the folder was deleted. When no other run writes it, run the same command again."
            )

    def _beat(self) -> None:
        files.write_bytes(files.join(self.store, f"{self.name}.pulse"), uuid.uuid4().bytes)


@contextmanager
def writer_lock(store: str) -> Iterator[Lock]:
    """Be the folder's only writer, or raise an error that names the one it has."""
    lock = Lock(store, f".writer-{uuid.uuid4().hex}")
    with _held(lock, _acquire):
        yield lock


@contextmanager
def reading(store: str) -> Iterator[None]:
    """Keep `prepare` from deleting the store's shards while the block lasts. It needs the right to write there."""
    with ExitStack() as stack:
        with suppress(files.StorageError):
            stack.enter_context(_held(Lock(store, f".reader-{uuid.uuid4().hex}"), _claim))
        yield


def living_reader(store: str) -> str | None:
    """The process of a reader of the store, if it has any. Void claims are deleted."""
    for name in _claims(store, "reader"):
        if who := _living_owner(store, name):
            return who
        _remove(store, name)
    return None


@contextmanager
def _held(lock: Lock, take: Callable[[Lock], None]) -> Iterator[None]:
    """Make a claim with `take`, keep its pulse going, and delete it afterwards."""
    over, made = threading.Event(), threading.Event()

    def hold() -> None:
        while not over.wait(PULSE_SECONDS):
            with suppress(RaysftError, OSError):
                if made.is_set() and files.info(files.join(lock.store, lock.name)):
                    lock._beat()
        with suppress(RaysftError, OSError):
            _remove(lock.store, lock.name)

    holder = threading.Thread(target=hold, daemon=True)
    holder.start()
    try:
        take(lock)
        made.set()
        yield
    finally:
        over.set()
        # A server that is away must not hold up the exit: a claim that stays behind is void anyway.
        if holder is not threading.current_thread():
            holder.join(10)


def _claim(lock: Lock) -> None:
    me = {"host": socket.gethostname(), "machine": _machine(), "pid": os.getpid(), "born": _born(os.getpid())}
    files.write_bytes(files.join(lock.store, lock.name), orjson.dumps(me))


def _acquire(lock: Lock) -> None:
    while True:
        for name in _claims(lock.store, "writer"):
            if who := _living_owner(lock.store, name):
                raise RaysftError(
                    f"{files.redact(lock.store)} is being written by {who}. "
                    "Wait for that run or stop it, or name another --out."
                )
            _remove(lock.store, name)
        _claim(lock)
        if _claims(lock.store, "writer") == [lock.name]:
            return
        _remove(lock.store, lock.name)
        time.sleep(random.uniform(0.05, 0.5))


def _claims(store: str, kind: str) -> list[str]:
    names = files.list_files(store, recursive=False)
    return [name for name in names if (found := _NAME.fullmatch(name)) and found[1] == kind and not found[2]]


def _remove(store: str, name: str) -> None:
    files.delete(files.join(store, f"{name}.pulse"))
    files.delete(files.join(store, name))


def _read(store: str, name: str) -> bytes | None:
    try:
        return files.read_bytes(files.join(store, name))
    except FileNotFoundError:
        return None


def _living_owner(store: str, name: str) -> str | None:
    """The process that holds a claim, or None if the claim is void."""
    try:
        owner: dict[str, Any] = orjson.loads(_read(store, name) or b"")
    except ValueError:
        return None
    who = f"process {owner['pid']} on {owner['host']}"
    here = owner["machine"] == _machine()
    alive = _born(owner["pid"]) == owner["born"] if here else _has_pulse(store, name, who)
    return who if alive else None


def _has_pulse(store: str, name: str, who: str) -> bool:
    """Watch the pulse for a change, since two machines' clocks cannot be compared."""
    say(f"Waiting for up to {VOID_SECONDS:.0f} s to learn whether {who} still uses {files.redact(store)}.")
    first = _read(store, f"{name}.pulse")
    for _ in range(30):
        time.sleep(VOID_SECONDS / 30)
        if _read(store, name) is None:
            return False
        if _read(store, f"{name}.pulse") not in (first, None):
            return True
    return False


def _machine() -> str:
    """The same for two processes only if each can see the other's id. Containers may share a host name."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"{file.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return f"{socket.gethostname()} {uuid.getnode()}"


def _born(pid: int) -> int | None:
    """When a living process began, in seconds after boot. It tells the process from a later one with its id."""
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else round(process.create_time() - psutil.boot_time())
    except psutil.Error:
        return None
