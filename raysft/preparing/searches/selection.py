"""The searches that follow the one for exact duplicates, in order: shared questions, leaks, near-duplicates and `take`.

Each sees only the records that those before it have left in. So the record that a near-duplicate names is not a leak,
and `take` keeps exactly as many as it is asked for.
"""

from collections.abc import Sequence
from typing import Any

from raysft.cluster.executor import Executor
from raysft.preparing.searches.contamination import find_contamination
from raysft.preparing.searches.eval_questions import SharedQuestions, find_shared_questions
from raysft.preparing.searches.near_duplicates import find_near_duplicates
from raysft.preparing.searches.near_examples import describe_near_copies
from raysft.preparing.searches.shares import Shares
from raysft.preparing.searches.take import find_not_taken
from raysft.reading.units import Unit

_EXAMPLES_PER_SEARCH = 8


def run_searches(shares: Shares, units: Sequence[Unit], sizes: dict[str, int], executor: Executor) -> dict[str, Any]:
    """Run the searches that the recipe asks for. `sizes` has the size of each work file.

    Return JSON with the `drops` files of each split, those that the job had already included; the `curation` that the
    manifest shows; and the count and examples of the questions that are `shared` with the evaluation data.
    """
    recipe = shares.job.recipe
    shared = SharedQuestions(total=0, examples=[], drop_files={})
    benchmarks = []
    pairs = []

    if recipe.holds_out:
        shared = find_shared_questions(shares.without_benchmarks(), executor)
        shares = shares.with_drops([shared.drop_files])

    if shares.job.questions:
        contamination = find_contamination(shares, executor)
        benchmarks = contamination.benchmarks
        pairs += contamination.examples[:_EXAMPLES_PER_SEARCH]
        shares = shares.with_drops(contamination.drop_files).without_benchmarks()

    if recipe.dedup == "near":
        if recipe.holds_out and not recipe.keep_eval_prompts:
            near_questions = find_near_duplicates(shares, "questions", sizes, executor)
            shares = shares.with_drops([near_questions.drop_files])
        near_records = find_near_duplicates(shares, "signatures", sizes, executor)
        pairs += describe_near_copies(shares, units, near_records.examples[:_EXAMPLES_PER_SEARCH], executor)
        shares = shares.with_drops([near_records.drop_files])

    if any(source.take for source in recipe.all_sources):
        shares = shares.with_drops(find_not_taken(shares, executor))

    return {
        "drops": shares.job.drops,
        "curation": {"benchmarks": benchmarks, "pairs": pairs},
        "shared": {"count": shared.total, "examples": [example.to_json() for example in shared.examples]},
    }
