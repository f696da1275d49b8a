"""Reading the questions of a benchmark that `decontaminate` names. The driver does this once, before any task."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from raysft import files
from raysft.curation.instructions import instructions_among
from raysft.curation.leaks import Question
from raysft.curation.questions import document_of, openings_of
from raysft.curation.texts import user_turns
from raysft.curation.where import value_at
from raysft.errors import RaysftError, Reject
from raysft.formats.context import Context, context_of
from raysft.formats.row_parser import parse_record
from raysft.reading.excerpts import rows_of
from raysft.reading.hub import find_files
from raysft.reading.listing import InputFile
from raysft.reading.splits import read_splits
from raysft.reading.units import count_lines, plan_units, with_first_lines
from raysft.recipe.schema import Recipe
from raysft.recipe.source import Benchmark, Source

_SURE_KEYS = ("question", "problem")
_LIKELY_KEYS = ("prompt", "instruction", "query", "input", "turns", "text")


class _Row(NamedTuple):
    file: str
    line: int
    value: Any


def read_questions(benchmark: Benchmark, recipe: Recipe) -> tuple[list[Question], str | None]:
    """Return a benchmark's questions, and its commit if it is on the Hub. A row without a question is an error."""
    source = Source.model_validate(benchmark.model_dump(exclude={"key"}))
    recipe = Recipe.model_validate({"limits": recipe.limits})  # without the format and names meant for the sources
    inputs, commit = find_files(source, held_out=True, usual_split="test")
    text_files = [file for file in inputs if _is_text_file(file)]
    data_files = [file for file in inputs if not _is_text_file(file)]
    rows = [*_read_lines(source, text_files), *_read_rows(source, data_files, recipe)]
    if not rows:
        raise RaysftError(f"the benchmark {benchmark.name} holds no questions. Check its path.")

    context = context_of(source, recipe)
    context.finds_secrets = False  # a question that holds one is searched for like any other
    texts = [_question_in(row, benchmark, context) for row in rows]
    if benchmark.key is None:
        for index, document in _documents_by_row(rows, context).items():
            texts[index] = document or texts[index]
    questions = [Question(benchmark.name, row.file, row.line, text) for row, text in zip(rows, texts, strict=True)]
    return questions, commit


def _is_text_file(file: InputFile) -> bool:
    return file.name.lower().endswith(".txt")


def _read_lines(source: Source, text_files: Sequence[InputFile]) -> Iterator[_Row]:
    """Yield each line that is not empty, since a text file has a question on each."""
    for file in text_files:
        text = files.read_bytes(file.location).decode(source.encoding or "utf-8-sig", "replace")
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield _Row(file.name, number, line.strip())


def _read_rows(source: Source, data_files: list[InputFile], recipe: Recipe) -> Iterator[_Row]:
    if not data_files:
        return
    units = plan_units(source, data_files, recipe)
    line_counts = [count_lines(unit) for unit in units if unit.is_byte_range]
    for unit in with_first_lines(units, line_counts):
        for split in read_splits(unit, recipe):
            for excerpt in split.excerpts:
                for line, value in rows_of(excerpt, recipe.limits):
                    yield _Row(excerpt.name, line, value)


def _question_in(row: _Row, benchmark: Benchmark, context: Context) -> str:
    if isinstance(row.value, Reject):
        raise RaysftError(f"{row.file}:{row.line}: this benchmark's row cannot be read: {row.value.detail}")
    text = next(_possible_questions(row.value, benchmark.key, context), None)
    if text is not None:
        return text
    wanted = f"text in `{benchmark.key}`" if benchmark.key else "question"
    keys = ""
    if isinstance(row.value, dict):
        keys = f"Its keys are {', '.join(row.value):.200}. "
    raise RaysftError(
        f"{row.file}:{row.line}: this benchmark's row has no {wanted}. {keys}Name the question's key in a recipe: "
        f"`decontaminate: [{{path: {files.redact(benchmark.path)}, key: KEY}}]`."
    )


def _possible_questions(row: Any, key: str | None, context: Context) -> Iterator[str]:
    """Yield the texts of a row that may be its question, the likeliest first."""
    if not isinstance(row, dict):
        yield from _texts_in(row, context)
        return
    if key:
        path = [key] if key in row else key.split(".")
        yield from _texts_in(value_at(row, path), context)
        return
    by_lower_case_key = {str(name).lower(): value for name, value in row.items()}
    for name in _SURE_KEYS:
        yield from _texts_in(by_lower_case_key.get(name), context)
    with suppress(Reject):
        yield from user_turns(parse_record(row, None, context))
    for name in _LIKELY_KEYS:
        yield from _texts_in(by_lower_case_key.get(name), context)


def _texts_in(value: Any, context: Context) -> Iterator[str]:
    """Yield a string itself, or the user turns of a list of strings or messages."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        with suppress(Reject):
            yield from user_turns(parse_record({"messages": value}, None, context))


def _documents_by_row(rows: list[_Row], context: Context) -> dict[int, str]:
    """Return, by the row's index, the system prompt of each chat whose first turn is an instruction about it.

    For such a chat, that document is what must not leak.
    """
    records = {}
    for index, row in enumerate(rows):
        with suppress(Reject):
            records[index] = parse_record(row.value, None, context)
    instructions = frozenset(instructions_among(openings_of(list(records.values()))))
    return {index: document_of(record, instructions) for index, record in records.items()}
