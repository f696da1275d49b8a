"""Real files, cold, beside generated files of about their size: is the generated text as hard as the real?"""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from unittest.mock import patch

from benchmarks.peers import PeerInput, load_tokenizer
from benchmarks.peers.floor import engine
from benchmarks.peers.rows import path_rows, write_rows
from benchmarks.peers.stages import records_by_split
from benchmarks.runs import PEER_VARIABLES, Row, Rows, Settings, run_peer, run_raysft, scratch_folder, steady_rate
from benchmarks.text import hardness, sample_of
from benchmarks.workloads import MB, WORKLOADS, generate
from raysft.types import Chat

_WARM_UP = 10_000


@patch.dict(os.environ, PEER_VARIABLES)
def _engine_rate(texts: Sequence[str]) -> float:
    """Bytes a CPU second through an engine with an empty cache, on one thread."""
    encode = engine()
    encode(["Tables are built on first use."])
    start = time.process_time()
    encode(list(texts))
    return sum(len(text.encode()) for text in texts) / (time.process_time() - start)


def real(settings: Settings) -> Rows:
    """Each file is seen once by a process of raysft's own. TRL has one process for all, which can only help it."""
    one_core = replace(settings, cores=1)
    files = {path.name: path for path in settings.real}
    for name in ("chats", "trees", "chinese"):
        files[f"generated: {WORKLOADS[name].title}"] = generate(name, 2 * MB, settings.work)
    warm_ups = [PeerInput(str(generate("chats", _WARM_UP, settings.work, seed)), 1) for seed in (1, 2)]
    with scratch_folder(settings) as folder:
        jobs = {}
        for number, (title, path) in enumerate(files.items()):
            records = [record for split in records_by_split(str(path)) for record in split]
            chats = [record for record in records if isinstance(record, Chat) and not record.tools]
            if not chats or len(chats) < len(records):
                raise SystemExit(f"{path} is not all chats or trees without tools. Leave it out of --real.")
            texts = sample_of(message.content for chat in chats for message in chat.messages)
            size = path.stat().st_size
            row: Row = {"bytes": size, **hardness(texts, load_tokenizer().backend_tokenizer)}
            row["engine_rate"] = max(_engine_rate(texts) for _ in range(3))
            row["stages_rate"] = size / run_peer("stages", [warm_ups[0], PeerInput(str(path), 1)], one_core)[1]
            row["seconds"] = run_raysft(path, settings)["seconds"] if path in settings.real else None
            yield title, row
            rows = (one for chat in chats for one in path_rows(chat.messages))
            jobs[title] = PeerInput(str(write_rows(rows, folder / f"{number}.jsonl")), 1, flattened=True)
        if "trl" in settings.peers:
            _, tiny, *seconds = run_peer("trl_trainer", [*warm_ups, *jobs.values()], one_core)
            for title, whole in zip(jobs, seconds, strict=True):
                yield title, {"trl_rate": steady_rate((_WARM_UP, files[title].stat().st_size), (tiny, whole))}
