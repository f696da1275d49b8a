"""The search for records that hold a question of a benchmark, for the recipe key `decontaminate`.

The matching itself (see `curation/leaks.py`) is done while each split is indexed, and is kept in its `leaks` file. The
search adds up those files, and drops the records that no earlier search has dropped.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

from raysft.accounting.tally import EXAMPLES
from raysft.cluster.executor import Executor
from raysft.curation.keys import SplitKeys
from raysft.curation.leaks import Leak, Questions
from raysft.curation.texts import preview_of
from raysft.preparing.plan import Job
from raysft.preparing.searches.shares import DropFiles, Shares, read_drops
from raysft.types import Omission

_EXAMPLES_PER_SOURCE = 2


@dataclass
class SplitLeaks:
    """The content of a split's `leaks` file. Questions go by their index in `Questions.all`."""

    records: list[tuple[int, int, float]] = field(default_factory=list)
    """For each record that has a leak: its number, the question that it has most of, and how much of that."""
    questions: list[int] = field(default_factory=list)
    """Every question that some record has."""
    examples: list[dict[str, Any]] = field(default_factory=list)

    def add(self, leaks: Sequence[Leak], first_number: int, questions: Questions, hashes: SplitKeys) -> None:
        """Add the leaks of a batch, whose first record has this number. `hashes` must hold the batch already."""
        self.questions += {leak.question for leak in leaks}
        worst_by_record: dict[int, Leak] = {}
        for leak in leaks:
            if leak.record not in worst_by_record or leak.coverage > worst_by_record[leak.record].coverage:
                worst_by_record[leak.record] = leak
        for leak in worst_by_record.values():
            number = first_number + leak.record
            self.records.append((number, leak.question, leak.coverage))
            if len(self.examples) < EXAMPLES:
                question = questions.all[leak.question]
                example = {
                    "source": hashes.files[number],
                    "line": hashes.lines[number],
                    "text": preview_of(leak.turn),
                    "share": round(leak.coverage, 2),
                    "matches": {"source": question.source, "line": question.line, "text": preview_of(question.text)},
                }
                self.examples.append(example)

    def to_bytes(self) -> bytes:
        questions = sorted(set(self.questions))
        return orjson.dumps({"records": self.records, "questions": questions, "examples": self.examples})


class Contamination(NamedTuple):
    """What the search found. The first two fields are JSON for the manifest."""

    benchmarks: list[dict[str, Any]]
    examples: list[dict[str, Any]]
    drop_files: list[DropFiles]


class _ShareLeaks(NamedTuple):
    questions_by_source: dict[str, set[int]]
    examples: list[dict[str, Any]]
    drop_files: DropFiles


def find_contamination(shares: Shares, executor: Executor) -> Contamination:
    results = executor.map(_list_leaks, shares, shares.all, "leaks to be listed")
    questions_by_source: dict[str, set[int]] = {source.name: set() for source in shares.job.recipe.sources}
    examples = []
    for result in results:
        examples += result.examples
        for source, questions in questions_by_source.items():
            questions.update(result.questions_by_source.get(source, ()))
    return Contamination(
        benchmarks=_count_by_benchmark(shares.job, questions_by_source),
        examples=[{"reason": "contaminated", **example} for example in _first_of_each_source(examples)],
        drop_files=[result.drop_files for result in results],
    )


def _list_leaks(shares: Shares, share: int) -> _ShareLeaks:
    job = shares.job
    assert job.questions
    questions_by_source: defaultdict[str, set[int]] = defaultdict(set)
    examples = []
    drops: defaultdict[int, dict[int, Omission]] = defaultdict(dict)
    for split in shares.splits_in(share):
        source = shares.splits[split].source
        leaks = SplitLeaks(**orjson.loads(shares.read(split, "leaks")))
        questions_by_source[source].update(leaks.questions)
        examples += [{"name": source, **example} for example in leaks.examples]
        if not leaks.records:
            continue
        dropped_already = read_drops(job, shares.splits[split].name)
        for number, question_index, coverage in leaks.records:
            if number not in dropped_already:
                question = job.questions.all[question_index]
                detail = f"it has {coverage:.0%} of the question at {question.source}:{question.line}."
                drops[split][number] = Omission("contaminated", detail)
    return _ShareLeaks(dict(questions_by_source), _first_of_each_source(examples), shares.write_drops(drops))


def _first_of_each_source(examples: list[dict[str, Any]]) -> list[dict[str, Any]]:
    by_source = defaultdict(list)
    for example in examples:
        by_source[example["name"]].append(example)
    first_examples = []
    for of_source in by_source.values():
        first_examples += of_source[:_EXAMPLES_PER_SOURCE]
    return first_examples


def _count_by_benchmark(job: Job, questions_by_source: dict[str, set[int]]) -> list[dict[str, Any]]:
    """Return, for each benchmark, its number of `questions`, how many were `found`, and how many in which `sources`."""
    assert job.questions
    benchmark_of = [question.benchmark for question in job.questions.all]

    def count_found(questions: set[int]) -> Counter[str]:
        return Counter(benchmark_of[question] for question in questions)

    found_by_source = {source: count_found(questions) for source, questions in questions_by_source.items()}
    found_anywhere = count_found(set().union(*questions_by_source.values()))
    return [
        {
            "name": benchmark,
            "questions": question_count,
            "found": found_anywhere[benchmark],
            "sources": {source: counts[benchmark] for source, counts in found_by_source.items()},
        }
        for benchmark, question_count in Counter(benchmark_of).items()
    ]
