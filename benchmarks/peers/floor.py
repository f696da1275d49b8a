"""The floor: `orjson` and the tokenizer engine, a process on each core, with no template, mask, pack or output."""

import io
import multiprocessing
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import fastokens
import orjson
import zstandard

from benchmarks.peers import PeerInput, load_tokenizer

_BATCH = 1 << 20


def engine() -> Callable[[list[str]], object]:
    """A batch encoder whose cache is empty."""
    return fastokens.Tokenizer.from_json_str(load_tokenizer().backend_tokenizer.to_str()).encode_batch_flat


def _texts(record: dict[str, Any]) -> list[str]:
    """Each piece of a record's text once, however many samples hold it."""
    if "prompt" in record:
        messages = [record["prompt"]]
        for message in messages:
            messages += message["replies"]
        return [message["text"] for message in messages]
    texts = [message["content"] for message in record["messages"]]
    if "tools" in record:
        texts.append(orjson.dumps(record["tools"]).decode())
        texts += [call["function"]["arguments"] for one in record["messages"] for call in one.get("tool_calls", ())]
    return texts


def _batches(job: PeerInput, worker: int) -> Iterator[bytes]:
    """This worker's share of the input, in runs of whole lines."""
    files = job.files()
    if len(files) > 1:
        for name in files[worker :: job.cores]:
            with open(name, "rb") as file:
                yield file.read()
    elif job.input.endswith(".zst"):
        with zstandard.open(job.input, "rb") as stream, io.BufferedReader(stream) as file:
            yield from islice(iter(lambda: file.read(_BATCH) + file.readline(), b""), worker, None, job.cores)
    else:
        with open(files[0], "rb") as file:
            for start in range(worker * _BATCH, os.path.getsize(files[0]), job.cores * _BATCH):
                file.seek(start)
                first = len(file.readline()) if start else 0
                if first <= _BATCH:
                    yield file.read(_BATCH - first) + file.readline()


def _work(job: PeerInput, worker: int) -> int:
    encode, records = engine(), 0
    for batch in _batches(job, worker):
        lines = batch.splitlines()
        encode([text for line in lines for text in _texts(orjson.loads(line))])
        records += len(lines)
    return records


def prepare(job: PeerInput, scratch: str) -> int:
    """Gives the number of records."""
    load_tokenizer()  # before the fork, so that the workers have it
    with multiprocessing.get_context("fork").Pool(job.cores) as pool:
        return sum(pool.map(partial(_work, job), range(job.cores), chunksize=1))
