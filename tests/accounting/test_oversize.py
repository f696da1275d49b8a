"""Input past a stated limit is refused, in a process that may not take 4 GB."""

import resource
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pytest

from tests.support import run_cli


def capped(*arguments):
    return run_cli(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30)))


def write_workbook(path, rows):
    """`rows` gives the XML after the header."""
    book = openpyxl.Workbook()
    book.active.append(["question", "answer"])
    plain = path.with_suffix(".plain")
    book.save(plain)
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new:
        for name in old.namelist():
            head, end, tail = old.read(name).partition(b"</sheetData>")
            with new.open(name, "w", force_zip64=True) as member:
                member.writelines([head, *(rows if end else ()), end, tail])


@pytest.mark.parametrize("magic", [b"PAR1", b"ARROW1", b"PK\x03\x04"])
def test_a_compressed_file_that_must_be_unpacked_whole_has_a_limit(tmp_path, magic):
    zeros = pa.compress(bytes(100_000_000), "zstd", asbytes=True)
    file = tmp_path / "a.zst"
    file.write_bytes(pa.compress(magic, "zstd", asbytes=True) + zeros * 50)
    done = capped("validate", file)
    assert done.returncode == 1 and "unpacks to more than 500,000,000 bytes. Unpack it" in done.stderr


def test_a_workbook_with_a_huge_cell_is_refused(tmp_path):
    cell = [b'<row r="2"><c r="A2" t="inlineStr"><is><t>', *[b"a" * 1_000_000] * 510, b"</t></is></c></row>"]
    file = tmp_path / "a.xlsx"
    write_workbook(file, cell)
    done = capped("validate", file)
    assert done.returncode == 1 and "Save it as CSV" in done.stderr


def test_an_empty_cell_in_the_last_column_costs_nothing(tmp_path):
    text = '<c r="{}{}" t="inlineStr"><is><t>word</t></is></c>'
    rows = [
        f'<row r="{index}">{text.format("A", index)}{text.format("B", index)}<c r="XFD{index}"/></row>'
        for index in range(2, 40_002)
    ]
    file = tmp_path / "a.xlsx"
    write_workbook(file, map(str.encode, rows))
    done = capped("validate", file)
    assert done.returncode == 0 and "40,000 kept" in done.stdout


def test_a_recipe_whose_aliases_multiply_is_refused(raysft):
    levels = [f"  v{index}: &v{index} [{', '.join([f'*v{index - 1}' if index else 'x'] * 9)}]" for index in range(7)]
    Path("r.yaml").write_text("\n".join(["sources: [a.jsonl]", "template_variables:", *levels]))
    done = raysft("validate", "--recipe", "r.yaml")
    assert done.status == 2 and "alias" in done.err
