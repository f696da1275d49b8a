"""Record which training runs on a store have not finished, so that `prepare` keeps the shards that they need.

`train` pins the store when it starts, and unpins it when it finishes. A pin is a folder under the store's `runs`, which
holds the run's location and a copy of the manifest that it trains on.
"""

import os
from contextlib import suppress

from raysft import files
from raysft.errors import RaysftError
from raysft.store.manifest import MANIFEST, Manifest, digest, read_manifest, write_manifest

_RUNS_FOLDER = "runs"
_LOCATION_FILE = "run.txt"


def _pin_folder(store: str, run: str) -> str:
    return files.join(store, _RUNS_FOLDER, digest(files.redact(run)))


def pin(store: str, manifest: Manifest, run: str) -> None:
    folder = _pin_folder(store, run)
    with suppress(files.StorageError):  # a user who cannot write the store cannot prepare it again either
        write_manifest(folder, manifest)
        files.write_bytes(files.join(folder, _LOCATION_FILE), files.redact(run).encode())


def unpin(store: str, run: str) -> None:
    folder = _pin_folder(store, run)
    with suppress(files.StorageError):
        files.delete(files.join(folder, _LOCATION_FILE))
        files.delete(files.join(folder, MANIFEST))
        if not files.is_url(store):
            with suppress(OSError):  # it is not there, or holds other runs
                os.rmdir(folder)
                os.rmdir(files.join(store, _RUNS_FOLDER))


def pinned(store: str, run: str) -> Manifest | None:
    """Return the manifest that the store had when this run began, or None if the run has no pin."""
    try:
        return read_manifest(_pin_folder(store, run))
    except RaysftError:
        return None


def unfinished_runs(store: str) -> dict[str, Manifest]:
    """Return the manifest that each unfinished run needs, by the run's location."""
    manifests = {}
    for name, file in files.list_files(files.join(store, _RUNS_FOLDER)).items():
        if name.endswith(f"/{_LOCATION_FILE}"):
            run = files.read_bytes(file.location).decode()
            manifest = pinned(store, run)
            if manifest:
                manifests[run] = manifest
    return manifests
