"""The summary that `prepare` prints of a store: its counts, what was left out, and what the user may want to act on.

`validate`, `convert` and the report use its parts.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from raysft.accounting.funnel import benchmark_lines, funnel_text, is_curated
from raysft.accounting.notes import note_line
from raysft.accounting.tally import UNLISTED, Tally, length_to_keep, lost_share, reason_in
from raysft.console import counted
from raysft.store.manifest import Manifest
from raysft.store.unread import unread_lines


def store_summary(manifest: Manifest, mix_lines: Sequence[str] = ()) -> str:
    counts = manifest.counts
    statistics = manifest.statistics
    tally = Tally.from_json(statistics["total"])
    counts_by_source = {name: source["counts"] for name, source in statistics["sources"].items()}
    benchmarks = statistics.get("curation", {}).get("benchmarks", [])

    lines = ["records  {records:,} = {kept:,} kept + {skipped:,} skipped + {rejected:,} rejected".format(**counts)]
    lines += _side_lines(manifest)
    if tally.groups:
        lines.append(f"groups   {groups_text(tally.groups)}")
    lines += [f"source   {line}" for line in _source_lines(manifest, tally)]
    lines += [f"mix      {line}" for line in mix_lines]
    lines += [f"answers  {line}" for line in reasoning_lines(counts_by_source)]
    lines += [f"leaks    {line}" for line in benchmark_lines(benchmarks)]
    lines += [f"left out {line}" for line in reason_lines(tally)]
    lines += [f"note     {line}" for line in advice_lines(tally, counts["trained_tokens"], manifest.recipe, counts)]
    return "\n".join(lines)


def _side_lines(manifest: Manifest) -> list[str]:
    """Return a line for the training data, and one for the evaluation data if there is any."""
    pack_length = manifest.recipe.get("pack_length") or manifest.recipe["max_length"]
    lines = []
    for side, counts in manifest.counts["sides"].items():
        if not counts["packs"]:
            continue
        fill = counts["tokens"] / counts["packs"] / pack_length
        lines.append(
            f"{side:<8} {counted(counts['samples'], 'sample')} in {counted(counts['packs'], 'pack')} "
            f"of {pack_length:,}, "
            f"{fill:.1%} full; {counts['tokens']:,} tokens, {counts['trained_tokens']:,} trained"
        )
    return lines


def _source_lines(manifest: Manifest, tally: Tally) -> list[str]:
    sources = manifest.counts["sources"]
    lines = []
    if is_curated(tally):
        for name, counts in sources.items():
            funnel = funnel_text(Tally.from_json(manifest.statistics["sources"][name]))
            lines.append(f"{name}: {funnel}, {counted(counts['packs'], 'pack')}")
    elif len(sources) > 1:
        for name, counts in sources.items():
            lines.append(f"{name}: {counts['kept']:,} of {counts['records']:,} records kept, {counts['packs']:,} packs")
    return lines


def reason_lines(tally: Tally, most: int = 8, kind: str = "") -> list[str]:
    """Return a line for each of the `most` commonest reasons, with its first case. `kind` picks those of one kind."""
    keys = [key for key in tally.reasons if key.startswith(kind)]
    if tally.counts["kept"]:  # the recipe's own filters are worth naming only if they leave nothing
        keys = [key for key in keys if reason_in(key) not in UNLISTED]
    keys.sort(key=lambda key: (-tally.reasons[key], key))
    lines = [_reason_line(tally.reasons[key], tally.examples[key][0]) for key in keys[:most]]
    if len(keys) > most:
        lines.append(f"and {len(keys) - most} more reasons")
    return lines


def _reason_line(count: int, example: dict[str, Any]) -> str:
    if example["kind"] == "turn":
        what_happened = f"{counted(count, 'turn')} dropped"
    else:
        what_happened = f"{counted(count, 'record')} {example['kind']}"
    detail = " ".join(example["detail"].split())
    return f"{what_happened} as {example['reason']}, such as {example['source']}:{example['line']}: {detail}"


def groups_text(counts: Mapping[str, int]) -> str:
    """Return the counts of `Tally.groups` in words, or an empty text if there are no scored answers."""
    answers = counts.get("answers", 0)
    pairs = counts.get("pairs", 0)
    if pairs:
        groups = counts.get("train", 0) + counts.get("eval", 0)
        share_longer = counts.get("longer", 0) / pairs
        return (
            f"{counted(groups, 'group')} with {answers:,} answers in {counted(pairs, 'pair')}; "
            f"the better answer is the longer in {share_longer:.0%} of the pairs"
        )
    if answers:
        good = counts.get("good", 0)
        return f"{counted(answers, 'answer')}: {good:,} good and {answers - good:,} bad"
    return ""


def reasoning_lines(sources: Mapping[str, Mapping[str, int]]) -> list[str]:
    """Return how many answers of each source have reasoning, given each one's counts. If none has any, say nothing."""
    if not any(counts.get("reasoning_answers") for counts in sources.values()):
        return []
    lines = []
    for name, counts in sources.items():
        answers = counts.get("answers", 0)
        reasoning = counts.get("reasoning_answers", 0)
        if answers:
            share = reasoning / answers
            lines.append(f"{name}: reasoning in {reasoning:,} of {counted(answers, 'answer')} ({share:.0%})")
    return lines


def advice_lines(tally: Tally, trained_tokens: int, recipe: dict[str, Any], overlap: dict[str, int]) -> list[str]:
    """Return a line for each thing that the user may want to act on."""
    return [
        *unread_lines(tally),
        *tally.notices,
        *(note_line(note, count) for note, count in tally.notes.most_common()),
        *_length_advice(tally, trained_tokens),
        *_overlap_advice(recipe, overlap),
        *_layout_advice(tally, recipe),
    ]


def _length_advice(tally: Tally, trained_tokens: int) -> list[str]:
    share = lost_share(tally, trained_tokens)
    if not share:
        return []
    loss = f"The length limit loses {counted(tally.lost.total(), 'trainable token')} ({share:.2%})"
    length = length_to_keep(tally, trained_tokens)
    if length:
        return [f"{loss}; --max-length {length} would keep 99%."]
    return [f"{loss}; this length keeps 99%."]


def _overlap_advice(recipe: dict[str, Any], overlap: dict[str, int]) -> list[str]:
    lines = []
    if overlap.get("duplicates") and not recipe["dedup"]:
        lines.append(f"Found {counted(overlap['duplicates'], 'exact duplicate')}. --dedup removes them.")
    if overlap.get("eval_prompts") and recipe["keep_eval_prompts"]:
        records = counted(overlap["eval_prompts"], "training record")
        lines.append(f"In {records}, the prompt is also in the evaluation data.")
    return lines


def _layout_advice(tally: Tally, recipe: dict[str, Any]) -> list[str]:
    flat_tokens = tally.counts["flat_tokens"]
    tree_tokens = tally.counts["tree_tokens"]
    if not flat_tokens:
        return []
    saving = 1 - tree_tokens / flat_tokens
    if recipe["layout"] == "tree":
        return [f"Token trees save {saving:.0%} of the {flat_tokens:,} tokens that flat samples would take."]
    if tree_tokens <= 0.9 * flat_tokens:
        return [f"--layout tree would train the same targets with about {saving:.0%} fewer tokens."]
    return []
