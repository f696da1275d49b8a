"""Saying why the builder gives a record no sample: it failed, it has a harm, or nothing in it is trained."""

from collections.abc import Sequence

from raysft.accounting.table import first_harm
from raysft.console import counted
from raysft.errors import RaysftError, Reject, Skip, unexpected
from raysft.rendering.outcome import Outcome, UntrainedTokens


def outcome_of_error(error: Exception) -> Outcome:
    """Return the outcome of a record on which building failed. An error that is not the record's is raised again."""
    if isinstance(error, RaysftError | MemoryError | ImportError):
        raise error
    if isinstance(error, Reject):
        return Outcome(refusal=error)
    return Outcome(refusal=unexpected(error))


def refuse_if_harmed(outcome: Outcome, allowed_harms: Sequence[str]) -> Outcome:
    """Return the outcome, or a refusal in its place if one of its notes is a harm that the recipe does not allow."""
    refusal = first_harm(outcome.notes, allowed_harms)
    if refusal is None:
        return outcome
    lost_tokens = sum(sample.trained_tokens for sample in outcome.samples)
    return Outcome(refusal=refusal, untrained=[UntrainedTokens(refusal.reason, lost_tokens)])


def explain_no_samples(outcome: Outcome, dropped_by_parser: int, allowed_harms: Sequence[str]) -> None:
    """Give an outcome without samples its refusal: a harm, or else the reason of the first turn that building dropped.

    The refusal takes the place of the turns that building dropped. The first `dropped_by_parser` turns stay listed.
    """
    dropped_turns = outcome.dropped[dropped_by_parser:]
    harm = first_harm(outcome.notes, allowed_harms)
    if harm:
        outcome.refusal = harm
    elif dropped_turns:
        reason, detail = dropped_turns[0]
        if len(dropped_turns) > 1:
            detail += f" The record also loses {counted(len(dropped_turns) - 1, 'other turn')}."
        outcome.refusal = Skip(reason, detail)
    else:
        outcome.refusal = Skip(
            "no_target", "it has no assistant turn or other text to train. Give it a reply, or remove it."
        )
    del outcome.dropped[dropped_by_parser:]
    outcome.notes.clear()
