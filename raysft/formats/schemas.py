"""The public data sets whose keys have a known meaning. Anywhere else, a key's name alone settles nothing.

A schema is no format. It only says what some keys mean in rows that a format reads, and so spares the user a doubt.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from raysft.reading.spellings import squeezed


@dataclass(frozen=True)
class Schema:
    name: str
    telltale_keys: tuple[str, ...]
    """A row that has all of these keys is of this schema."""
    scores: tuple[str, ...] = ()
    """These keys say how good an answer is. Higher is better, except for a rank."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """It gives raysft's name for each key that the data set names otherwise."""
    leaves_out: tuple[str, ...] = ()
    """These keys are about a record, and are no part of what the model sees or says."""


SCHEMAS = [
    Schema("LLaMA-Factory's KTO data", ("kto_tag",), scores=("kto_tag",)),
    Schema("Nectar", ("answers", "good_natured"), scores=("rank",)),
    Schema("NeMo RL's rankings", ("context", "completions"), scores=("rank",)),
    Schema(
        "UltraFeedback",
        ("correct_answers", "incorrect_answers"),
        scores=("overall_score",),
        leaves_out=("correct_answers", "incorrect_answers"),
    ),
    Schema("SHP", ("human_ref_A", "human_ref_B"), renames={"labels": "first_wins", "history": "prompt"}),
    Schema(
        "HelpSteer2",
        ("preference_statement",),
        renames={"preference_strength": "signed_preference"},
        leaves_out=(
            "preference_statement",
            "preference_elaboration",
            "three_most_similar_preferences",
            "all_preferences_unprocessed",
        ),
    ),
    Schema(
        "HelpSteer3",
        ("individual_preference",),
        renames={"overall_preference": "signed_preference"},
        leaves_out=("individual_preference",),
    ),
    Schema(
        "trajectories on SWE-bench's tasks",
        ("instance_id",),
        scores=("resolved",),
        leaves_out=("patch", "model_patch", "generated_patch", "test_result", "eval_logs"),
    ),
    Schema("Nebius's trajectories", ("instance_id", "exit_status", "target"), renames={"target": "resolved"}),
    Schema("tau-bench", ("task_id", "trial", "info"), scores=("reward",), leaves_out=("info",)),
    Schema("distilabel", ("distilabel_metadata",), leaves_out=("distilabel_metadata",)),
    Schema(
        "distilabel's judged pairs",
        ("labelling_prompt", "raw_labelling_response"),
        leaves_out=(
            "labelling_prompt",
            "raw_labelling_response",
            "rationale",
            "generations",
            "original_chosen",
            "original_rejected",
        ),
    ),
    Schema("Magpie", ("intent", "knowledge", "difficulty"), leaves_out=("intent", "knowledge", "quality_explanation")),
    Schema("Magpie's rankings", ("responses", "rewards_armorm"), renames={"rewards_armorm": "rewards"}),
    Schema("OpenR1", ("generations", "is_reasoning_complete"), leaves_out=("generations", "solution")),
    Schema("MetaMathQA", ("original_question", "type"), leaves_out=("original_question",)),
]


@lru_cache(maxsize=1024)
def schemas_of(keys: tuple[str, ...]) -> tuple[Schema, ...]:
    """Return the schemas of a row with these keys. It may have several, as when one tool adds to another's output."""
    present = _squeezed(keys)
    return tuple(schema for schema in SCHEMAS if _squeezed(schema.telltale_keys) <= present)


def is_score_of(schemas: Iterable[Schema], key: str) -> bool:
    return any(squeezed(key) in _squeezed(schema.scores) for schema in schemas)


def is_left_out_by(schemas: Iterable[Schema], key: str) -> bool:
    return any(squeezed(key) in _squeezed(schema.leaves_out) for schema in schemas)


def _squeezed(keys: Iterable[str]) -> set[str]:
    return {squeezed(str(key)) for key in keys}
