"""Record which data files a store was prepared from, so that `raysft score --to` can tell that they are still those.

A file's stamp is a hash of its name, its size, its times and where any link leads. The stamps are a work file, and not
part of the manifest, which is the same for the same data.
"""

from raysft.store.manifest import Manifest
from raysft.store.reader import Store
from raysft.store.work import WORK_FOLDER, Folder, StorageFolder, read_json, write_json

INPUT_STAMPS = f"{WORK_FOLDER}/inputs.json"


def write_input_stamps(folder: Folder, manifest: Manifest, stamps: set[str]) -> None:
    recorded = {"store": manifest.fingerprint, "stamps": sorted(stamps)}
    if read_json(folder, INPUT_STAMPS) != recorded:
        write_json(folder, INPUT_STAMPS, recorded)


def read_input_stamps(store: Store) -> set[str]:
    """Return the stamp of each data file. There are none if `prepare` did not record them for these very packs."""
    recorded = read_json(StorageFolder(store.path), INPUT_STAMPS)
    if not recorded or recorded["store"] != store.fingerprint:
        return set()
    return set(recorded["stamps"])
