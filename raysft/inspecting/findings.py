"""Build the JSON that `raysft validate --json` prints, which is called its findings.

`findings_text.py` puts the same JSON into words, and the report shows two of its parts: the problems and the
lengths. Scripts read these keys, so they must not change.
"""

from itertools import accumulate
from typing import TYPE_CHECKING, Any

from raysft.accounting.funnel import is_curated
from raysft.accounting.tally import FATES, UNLISTED, Tally, bucket_width, length_to_keep, lost_share
from raysft.formats.unread import key_reports_as_json
from raysft.inspecting.curation import curation_summary
from raysft.loading import mixing
from raysft.loading.mix_summary import mix_findings, weight_notes
from raysft.loading.mixing import SourceSize
from raysft.store.summary import advice_lines

if TYPE_CHECKING:
    from raysft.preparing.account import Account

_KINDS_IN_ORDER = ("rejected", "skipped", "turn")
_QUANTILES = {"median": 0.5, "p90": 0.9, "p99": 0.99, "longest": 1}


def findings_of(account: "Account", warnings: list[str]) -> dict[str, Any]:
    recipe = account.job.recipe
    tally = account.total_tally
    failure = account.failure()
    trained_tokens = account.size()["trained_tokens"]
    sides = {side: account.size(side) for side in ("train", "eval")}
    is_tokenized = recipe.model is not None
    sources = _source_sizes(account)
    notes = advice_lines(tally, trained_tokens, recipe.model_dump(), {}) + weight_notes(sources, recipe.train.mix_by)
    return {
        "ok": failure is None,
        "failure": failure,
        "model": recipe.model,
        "counts": {fate: tally.counts[fate] for fate in FATES},
        "sources": _source_findings(account),
        "problems": problem_findings(tally),
        "curated": recipe.curates or is_curated(tally),
        **curation_summary(account.tallies, account.curation),
        "unread": key_reports_as_json(tally),
        "duplicates": _overlap_findings(account, "duplicates", is_removed=bool(recipe.dedup)),
        "eval_prompts": _overlap_findings(account, "eval_prompts", is_removed=not recipe.keep_eval_prompts),
        "sides": sides if is_tokenized else None,
        "pack_length": recipe.pack_tokens,
        "groups": dict(tally.groups) or None,
        "lengths": length_findings(tally, trained_tokens, recipe.max_length) if is_tokenized else None,
        "training": _training_findings(account, sources),
        "warnings": warnings,
        "notes": notes,
    }


def _source_findings(account: "Account") -> list[dict[str, Any]]:
    eval_sources = {source.name for source in account.job.recipe.eval}
    sources = []
    for name, tally in account.tallies.items():
        side = "eval" if name in eval_sources else "train"
        counts = {key: tally.counts[key] for key in (*FATES, "answers", "reasoning_answers")}
        sources.append({"name": name, "side": side, "formats": dict(tally.formats.most_common()), **counts})
    return sources


def _overlap_findings(account: "Account", kind: str, *, is_removed: bool) -> dict[str, Any]:
    """Return the records that repeat another, or those that share a prompt with the evaluation data."""
    examples = []
    for _split, _number, (file, line), (other_file, other_line) in account.overlap["examples"][kind]:
        examples.append({"source": file, "line": line, "matches": {"source": other_file, "line": other_line}})
    return {"count": account.overlap[kind], "removed_by_prepare": is_removed, "examples": examples}


def problem_findings(tally: Tally) -> list[dict[str, Any]]:
    """Return the rejected records, the skipped records and the dropped turns by reason, each kind's commonest first.

    What `where`, a transform or `take` left out on purpose is no problem, and shows only in the funnels.
    """
    problems: list[dict[str, Any]] = []
    for key, count in sorted(tally.reasons.items()):
        kind, _, reason = key.partition(":")
        if reason in UNLISTED:
            continue
        examples = [
            {"source": example["source"], "line": example["line"], "detail": example["detail"]}
            for example in tally.examples[key]
        ]
        problems.append({"kind": kind, "reason": reason, "count": count, "examples": examples})
    return sorted(problems, key=lambda problem: (_KINDS_IN_ORDER.index(problem["kind"]), -problem["count"]))


def length_findings(tally: Tally, trained_tokens: int, max_length: int) -> dict[str, Any]:
    """Return the samples' lengths and what the limit loses. Each length is rounded up to its bucket."""
    histogram = [
        {"up_to": min(int(bound), max_length), "samples": tally.lengths[bound]}
        for bound in sorted(tally.lengths, key=int)
    ]
    return {
        "max_length": max_length,
        "bucket": bucket_width(max_length),
        "histogram": histogram,
        **{name: _quantile(histogram, share) for name, share in _QUANTILES.items()},
        "lost_tokens": tally.lost.total(),
        "lost_share": lost_share(tally, trained_tokens),
        "length_to_keep_99_percent": length_to_keep(tally, trained_tokens),
        "longer_limits": _longer_limits(tally, max_length),
    }


def _quantile(histogram: list[dict[str, int]], share: float) -> int | None:
    counts = [bucket["samples"] for bucket in histogram]
    wanted_samples = share * sum(counts)
    for bucket, samples_so_far in zip(histogram, accumulate(counts), strict=True):
        if samples_so_far >= wanted_samples:
            return bucket["up_to"]
    return None


def _longer_limits(tally: Tally, max_length: int) -> list[dict[str, int]]:
    """Return each larger power of two that would lose fewer tokens than the one before, until none are lost."""
    limits = []
    limit = max_length
    lost_tokens = tally.lost.total()
    while lost_tokens:
        limit = 1 << limit.bit_length()
        still_lost = sum(tokens for needed_length, tokens in tally.lost.items() if int(needed_length) > limit)
        if still_lost < lost_tokens:
            limits.append({"max_length": limit, "lost_tokens": still_lost})
        lost_tokens = still_lost
    return limits


def _training_findings(account: "Account", sources: list[SourceSize]) -> dict[str, Any] | None:
    """Return how long a run on this data would be and what it would draw, or None if there is nothing to train."""
    size = account.size("train")
    if not size["packs"]:
        return None
    options = account.job.recipe.train
    groups_or_samples = account.total_tally.groups["train"] or size["samples"]
    global_batch = options.step_packs(1, groups_or_samples / size["packs"])
    steps_per_epoch = mixing.steps_per_epoch(sources, global_batch)
    steps = options.run_steps(steps_per_epoch)
    return {
        "global_batch": global_batch,
        "steps_per_epoch": steps_per_epoch,
        "steps": steps,
        "mix_by": options.mix_by,
        "sources": mix_findings(sources, global_batch, steps, options.mix_by),
    }


def _source_sizes(account: "Account") -> list[SourceSize]:
    recipe = account.job.recipe
    sizes = []
    for source in recipe.sources:
        size = account.size("train", source.name)
        if size["packs"]:
            sizes.append(
                SourceSize(
                    source.name, size["packs"], size["tokens"], size["trained_tokens"], source.weight, source.repeat
                )
            )
    # A source that keeps nothing fails the run, and an error about its weight must not hide that.
    if account.failure() or not sizes:
        return sizes
    return mixing.reweigh(sizes, recipe.train.weights)
