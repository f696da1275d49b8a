"""Find the images that a store has lost, so that `prepare` can store them again.

An image is lost if a shard needs it, and its file was deleted or was changed after the store was finished.
"""

from collections.abc import Iterable
from contextlib import suppress

from raysft import files
from raysft.errors import RaysftError
from raysft.images.places import IMAGE_FILE, image_file
from raysft.store.manifest import MANIFEST, Shard
from raysft.store.reader import images_in
from raysft.store.work import WORK_FILE, StorageFolder, for_each, shards_in_receipt


def intact_images(store: str, listing: dict[str, files.FileInfo]) -> set[str]:
    """Return the image files in the store's listing that are undamaged. Only those newer than the manifest are read."""
    images = set(filter(IMAGE_FILE.fullmatch, listing))
    if MANIFEST not in listing:
        return images
    newer = [file for file in images if listing[file].modified_ns >= listing[MANIFEST].modified_ns]
    checksums = for_each(store, files.file_checksum, [listing[file].location for file in newer])
    # An image's file is named by its checksum.
    damaged = {file for file, checksum in zip(newer, checksums, strict=True) if checksum not in file}
    return images - damaged


def lost_images(store: str, shards: Iterable[Shard], intact: set[str]) -> set[str]:
    """Return the image files that these shards need, and that are not among the intact ones."""
    needed: set[str] = set()
    for shard in shards:
        with suppress(RaysftError):  # a shard that is lost has a remedy of its own
            needed.update(map(image_file, images_in(store, [shard])))
    return needed - intact


def forget_lost_images(store: str) -> int:
    """Delete damaged images, and the receipt of each split that needs a lost one, so that it is done again.

    Return the number of lost images. Call this under the writer's lock.
    """
    listing = files.list_files(store)
    work_files = list(filter(WORK_FILE.fullmatch, listing))
    if not any(file.endswith(".images") for file in work_files):
        return 0
    intact = intact_images(store, listing)
    for file in filter(IMAGE_FILE.fullmatch, listing):
        if file not in intact:
            files.delete(listing[file].location)

    def check_receipt(file: str) -> set[str]:
        lost = lost_images(store, shards_in_receipt(StorageFolder(store), file), intact)
        if lost:
            files.delete(listing[file].location)
        return lost

    receipt_files = [file for file in work_files if file.endswith(".receipt")]
    all_lost: set[str] = set()
    for lost in for_each(store, check_receipt, receipt_files):
        all_lost |= lost
    return len(all_lost)
