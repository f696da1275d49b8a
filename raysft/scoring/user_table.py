"""Write the table of records to the file that `raysft score --to` names."""

from contextlib import suppress

import orjson
import pyarrow as pa

from raysft import files
from raysft.cluster.checks import check_writable
from raysft.console import say
from raysft.curation.scores import CHECKSUMS
from raysft.errors import RaysftError, UsageError
from raysft.preparing.plan import stamps_of
from raysft.reading.hub import find_files
from raysft.recipe.source import Source
from raysft.store.input_stamps import read_input_stamps
from raysft.store.output_checks import check_output_file, inputs_of
from raysft.store.reader import Store
from raysft.store.row_files import is_json_lines, is_parquet, write_rows

_BATCH_ROWS = 10_000


def check_table_file(to: str, store: Store) -> None:
    """Raise unless the table can be written to this file, in the type that its name says."""
    if not (is_parquet(to) or is_json_lines(to)):
        raise UsageError(f"{files.redact(to)}: give --to a .parquet, .jsonl, .jsonl.gz or .jsonl.zst file.")
    check_output_file(to, inputs_of(store))
    check_writable(files.locate(to).rpartition("/")[0])


def write_table(to: str, store: Store, records: pa.Table) -> None:
    """Write the table. A Parquet file also has each data file's checksum, so that a source's `scores` can name it."""
    table = records.drop_columns(["side", "pack"])
    schema = table.schema
    if is_parquet(to):
        scored_files = set(table["source"].unique().to_pylist())
        checksums = _checksums_of_prepared_files(store, scored_files)
        _warn_of_unknown_files(scored_files - checksums.keys())
        schema = schema.with_metadata({CHECKSUMS: orjson.dumps(checksums)})
    rows = (row for batch in table.to_batches(_BATCH_ROWS) for row in batch.to_pylist())
    write_rows(to, rows, schema)


def _checksums_of_prepared_files(store: Store, names: set[str]) -> dict[str, str]:
    """Return the checksum of each of these data files that is still the file that the store was prepared from."""
    stamps = read_input_stamps(store)
    checksums = {}
    for key in ("sources", "eval"):
        for source in store.manifest.recipe.get(key, ()):
            with suppress(RaysftError):  # it is a Dataset, or lies elsewhere by now
                data_files, _ = find_files(Source.model_validate(source), held_out=key == "eval")
                for file, stamp in zip(data_files, stamps_of(data_files), strict=True):
                    if file.name in names and stamp in stamps:
                        checksums[file.name] = files.file_checksum(file.location)
    return checksums


def _warn_of_unknown_files(names: set[str]) -> None:
    if names:
        say(
            f"Nothing shows that {min(names)} is as it was prepared, so this table cannot be its `scores`. If it is a "
            "file, run the store's `raysft prepare` again, and then this command in the same folder."
        )
