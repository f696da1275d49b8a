"""This module reads a text or Markdown file as a document."""

from collections.abc import Iterator
from dataclasses import replace

import orjson

from raysft.reading.containers.lines import cut_lines
from raysft.reading.excerpts import Excerpt, refusal_excerpt
from raysft.reading.refusals import not_utf8
from raysft.recipe.reading import Limits

_DOCUMENT_BYTES = 4_000_000
"""A longer file is several documents, cut at line ends, which bounds the memory that tokenizing one takes."""


def cut_documents(name: str, blocks: Iterator[bytes], limits: Limits) -> Iterator[Excerpt]:
    """Yield an excerpt for each document, with one row that has `text`. The row's line is where the document starts."""
    for excerpt in cut_lines(name, blocks, _DOCUMENT_BYTES, limits):
        if excerpt.kind != "lines":
            yield excerpt
            continue
        try:
            yield replace(excerpt, data=orjson.dumps({"text": excerpt.data.decode().replace("\r\n", "\n")}))
        except UnicodeDecodeError as error:
            bad_line = excerpt.first_line + excerpt.data.count(b"\n", 0, error.start)
            yield refusal_excerpt(name, bad_line, not_utf8(error))
