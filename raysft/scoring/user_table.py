"""Write the table of records to the file that `raysft score --to` names."""

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from raysft import files
from raysft.cluster.checks import check_writable
from raysft.console import say
from raysft.curation.scores import CHECKSUMS
from raysft.errors import RaysftError, UsageError
from raysft.preparing.storing.prepared_files import prepared_files
from raysft.reading.streams import open_content
from raysft.store.output_checks import check_not_read, check_output_file, inputs_of, score_tables_of
from raysft.store.reader import Store
from raysft.store.row_files import is_json_lines, is_parquet, write_rows
from raysft.store.score_files import SCORES_FOLDER

_BATCH_ROWS = 10_000
_FIRST_COLUMNS = ["source", "line", "trained_tokens", "loss"]


def check_table_file(to: str, store: Store) -> None:
    """Raise unless the table can be written to this file, in the type that its name says."""
    if not (is_parquet(to) or is_json_lines(to)):
        raise UsageError(f"{files.redact(to)}: give --to a .parquet, .jsonl, .jsonl.gz or .jsonl.zst file.")
    check_not_read(to, store)
    inputs = inputs_of(store)
    if _is_table_of_records(to):  # then it is no data file, whatever its path looks like
        inputs = [*score_tables_of(store), files.join(store.path, SCORES_FOLDER, "*", "records-*")]
    check_output_file(to, inputs)
    check_writable(files.locate(to).rpartition("/")[0])


def _is_table_of_records(to: str) -> bool:
    try:
        with files.open_read(files.locate(to)) as file:
            if is_parquet(to):
                columns = pq.read_schema(file).names
            else:
                first_line = open_content(to, file, encoding=None).first_bytes.partition(b"\n")[0]
                columns = list(orjson.loads(first_line))
    except (OSError, ValueError, TypeError, RaysftError, pa.ArrowException):
        return False
    return columns[: len(_FIRST_COLUMNS)] == _FIRST_COLUMNS


def write_table(to: str, store: Store, records: pa.Table) -> None:
    """Write the table. A Parquet file also has each data file's checksum, so that a source's `scores` can name it."""
    table = records.drop_columns(["side", "pack"])
    schema = table.schema
    if is_parquet(to):
        checksums = {file.name: files.file_checksum(file.location) for file in prepared_files(store)}
        _warn_of_unknown_files(set(table["source"].unique().to_pylist()) - checksums.keys())
        schema = schema.with_metadata({CHECKSUMS: orjson.dumps(checksums, option=orjson.OPT_SORT_KEYS)})
    rows = (row for batch in table.to_batches(_BATCH_ROWS) for row in batch.to_pylist())
    write_rows(to, rows, schema)


def _warn_of_unknown_files(names: set[str]) -> None:
    if names:
        say(
            f"Nothing shows that {min(names)} is as it was prepared, so this table cannot be its `scores`. If it is a "
            "file, run the store's `raysft prepare` again, and then this command in the same folder."
        )
