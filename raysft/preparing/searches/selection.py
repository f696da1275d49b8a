"""The searches that follow that for exact duplicates: shared questions, leaks, near-duplicates and `take`.

Each sees only the records that those before it left in, so the record that a near-duplicate names is not a leak.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import orjson

from raysft.cluster.executor import Executor
from raysft.curation.texts import excerpt, own_text
from raysft.errors import Reject
from raysft.preparing.curating import curated
from raysft.preparing.plan import Job
from raysft.preparing.searches.eval_questions import find_shared_questions
from raysft.preparing.searches.index import Leaks
from raysft.preparing.searches.near_duplicates import find_near_duplicates
from raysft.preparing.searches.shares import Shares, read_drops, write_drops
from raysft.preparing.searches.take import find_not_taken
from raysft.reading.splits import read_splits
from raysft.reading.units import Unit

LEAK_DETAIL = "it has {:.0%} of the question at {}:{}."
_PAIRS_SHOWN = 8
_LEAKS_OF_A_SOURCE = 2


def select(shares: Shares, units: Sequence[Unit], sizes: dict[str, int], executor: Executor) -> dict[str, Any]:
    """`drops`, with those that the job has already; the `shared` questions; and the `curation` to show."""
    job, shown = shares.job, dict[str, Any](benchmarks=[], pairs=[])
    count, cases = 0, list[Any]()
    if job.recipe.holds_out:
        files, count, cases = find_shared_questions(replace(shares, job=replace(job, questions=None)), executor)
        shares = _with_drops(shares, files)
    if job.questions:
        found = executor.map(_list_leaks, shares, shares.all, "leaks to be listed")
        shown["benchmarks"] = _found_shares(job, [own for _, own, _ in found])
        leaks = _first_of_each([pair for _, _, pairs in found for pair in pairs])
        shown["pairs"] += [{"reason": "contaminated", **pair} for pair in leaks[:_PAIRS_SHOWN]]
        shares = _with_drops(shares, {split: file for files, _, _ in found for split, file in files.items()})
    shares = replace(shares, job=replace(shares.job, questions=None))  # they are large, and not needed again
    if job.recipe.dedup == "near":
        if job.recipe.holds_out and not job.recipe.keep_eval_prompts:
            shares = _with_drops(shares, find_near_duplicates(shares, "questions", sizes, executor)[0])
        files, pairs = find_near_duplicates(shares, "signatures", sizes, executor)
        shown["pairs"] += _with_texts(shares, units, pairs[:_PAIRS_SHOWN], executor)
        shares = _with_drops(shares, files)
    if any(source.take for source in job.recipe.all_sources):
        shares = _with_drops(shares, find_not_taken(shares, executor))
    return {"drops": shares.job.drops, "curation": shown, "shared": {"count": count, "examples": cases}}


def _with_drops(shares: Shares, files: Mapping[str, str]) -> Shares:
    drops = {**shares.job.drops, **{split: [*shares.job.drops.get(split, ()), file] for split, file in files.items()}}
    return replace(shares, job=replace(shares.job, drops=drops))


def _list_leaks(shares: Shares, share: int) -> tuple[dict[str, str], dict[str, set[int]], list[dict[str, Any]]]:
    """Each split's drops file, the questions that each source has, and some pairs."""
    job, files, found, pairs = shares.job, {}, defaultdict[str, set[int]](set), []
    assert job.questions
    for number in shares.of_share(share):
        split, leaks = shares.splits[number], Leaks(**orjson.loads(shares.read(number, "leaks")))
        found[split.source].update(leaks.questions)
        pairs += [{"name": split.source, **pair} for pair in leaks.examples]
        out = read_drops(job, split.name) if leaks.records else {}
        if drops := {
            at: ("contaminated", LEAK_DETAIL.format(part, *job.questions.all[question][1:3]))
            for at, question, part in leaks.records
            if at not in out
        }:
            files[split.name] = write_drops(job.folder, drops)
    return files, dict(found), _first_of_each(pairs)


def _first_of_each(pairs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    by_source = defaultdict(list)
    for pair in pairs:
        by_source[pair["name"]].append(pair)
    return [pair for own in by_source.values() for pair in own[:_LEAKS_OF_A_SOURCE]]


def _found_shares(job: Job, found: list[dict[str, set[int]]]) -> list[dict[str, Any]]:
    """For each benchmark: its number of `questions`, how many were `found`, and how many in each of the `sources`."""
    assert job.questions
    owners = [question.benchmark for question in job.questions.all]
    by_source = {one.name: set().union(*(own.get(one.name, ()) for own in found)) for one in job.recipe.sources}
    counts = {name: Counter(owners[at] for at in own) for name, own in by_source.items()}
    anywhere = Counter(owners[at] for at in set().union(*by_source.values()))
    return [
        {
            "name": name,
            "questions": size,
            "found": anywhere[name],
            "sources": {source: own[name] for source, own in counts.items()},
        }
        for name, size in Counter(owners).items()
    ]


def _with_texts(shares: Shares, units: Sequence[Unit], pairs: list[Any], executor: Executor) -> list[dict[str, Any]]:
    """The pairs with their files, lines and texts, for which their splits are read again."""
    wanted = defaultdict(set)
    for split, at in chain.from_iterable(pair[1:] for pair in pairs):
        wanted[split].add(at)
    items = [(split, units[shares.splits[split].unit], numbers) for split, numbers in wanted.items()]
    read = executor.map(_read_records, shares, items, "near-duplicates to be read") if items else []
    records = {place: record for found in read for place, record in found.items()}
    return [
        {"reason": "near_duplicate", "name": shares.splits[own[0]].source, **records[own]}
        | {"share": alike, "matches": records[other]}
        for alike, own, other in pairs
    ]


def _read_records(shares: Shares, item: tuple[int, Unit, set[int]]) -> dict[tuple[int, int], dict[str, Any]]:
    (number, unit, wanted), job = item, shares.job
    split = next(islice(read_splits(unit, job.recipe), shares.splits[number].place, None))
    entries = (entry for batch in curated(job, unit.source, split) for entry in batch.all_entries())
    records: Any = (entry for entry in entries if not isinstance(entry.record, Reject))
    ((_, keys, _),) = shares.keys([number])  # they have the true lines, which a byte range may not know
    return {
        (number, at): {
            "source": entry.source,
            "line": int(keys["line"][at]),
            "text": excerpt(own_text(entry.record, job.recipe.near_duplicates.by)),
        }
        for at, entry in enumerate(islice(records, max(wanted) + 1))
        if at in wanted
    }
