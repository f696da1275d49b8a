"""This module checks a run's input files: no store wrote them, and they stay as they are until the run ends."""

from functools import cache

from raysft import files
from raysft.console import counted, say
from raysft.errors import UsageError
from raysft.reading.listing import InputFile
from raysft.reading.opening import changed_error
from raysft.reading.units import Unit
from raysft.store.cleanup import is_store, store_holding
from raysft.store.work import INDEX, Folder, for_each, write_json


def without_store_files(source_name: str, inputs: list[InputFile], out: str | None) -> list[InputFile]:
    """Return a source's files without those of any store that its folder or glob covers, such as the one at `out`."""

    @cache
    def is_store_folder(folder: str) -> bool:
        return folder == out or is_store(folder)

    stores = {file: store_holding(file.location, is_store_folder) for file in inputs}
    data_files = [file for file, store in stores.items() if store is None]
    first_store = next((store for store in stores.values() if store), None)
    if first_store:
        store_name = files.redact(first_store)
        if not data_files:
            raise UsageError(f"{source_name} names only files of the store {store_name}. Name the raw data.")
        left_out = counted(len(stores) - len(data_files), "file")
        say(f"{source_name}: not read, as part of the store {store_name}: {left_out}.")
    return data_files


def refuse_changed_input(units: list[Unit], folder: Folder) -> None:
    """Raise if a file is not as it was listed. Its splits may then be of two versions, so the index is emptied."""
    by_location = {file.location: file for unit in units for file in unit.files}
    inputs = list(by_location.values())
    any_remote_location = next(filter(files.is_url, by_location), "")
    for file, is_unchanged in zip(inputs, for_each(any_remote_location, _is_unchanged, inputs), strict=True):
        if not is_unchanged:
            write_json(folder, INDEX, {})
            raise changed_error(file)


def _is_unchanged(file: InputFile) -> bool:
    now = files.info(file.location)
    if now is None or now.size != file.size:
        return False
    if files.is_url(file.location):  # a server's listing has finer times than its headers
        return abs(now.modified_ns - file.modified_ns) < 10**9
    return now.modified_ns == file.modified_ns
