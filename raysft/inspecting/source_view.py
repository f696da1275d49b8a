"""What `raysft inspect` shows of a source: a few records, each as `prepare` would tokenize it or refuse it."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from fnmatch import fnmatch
from itertools import islice

from raysft import files
from raysft.accounting.notes import note_line
from raysft.accounting.tally import Tally
from raysft.console import counted, say
from raysft.errors import RaysftError, Reject, Skip
from raysft.formats.unread import hints_at_a_doubt
from raysft.inspecting.curation import curation_lines, side_by_side
from raysft.inspecting.lines import LineRange
from raysft.inspecting.masks import ShownText
from raysft.inspecting.parsed_view import show_parsed
from raysft.inspecting.records import PickedRecord, first_records, records_at
from raysft.inspecting.sample_view import show_samples
from raysft.inspecting.searched import apply_searches
from raysft.inspecting.terminal import Terminal
from raysft.inspecting.vocabulary import Vocabulary, load_vocabulary
from raysft.objectives import OBJECTIVES
from raysft.preparing.inputs.doubts import find_early_doubt
from raysft.preparing.plan import Job, builder_of, file_units, make_job
from raysft.reading.units import Unit
from raysft.recipe.schema import Recipe
from raysft.recipe.source import Source
from raysft.rendering.outcome import Outcome
from raysft.types import Chat, Omission, Record, Sample

_FIRST_RECORDS = 3
_BYTES_SEARCHED_FOR_A_DOUBT = 50_000
_LONGEST_RAW_LINE = 2000


def source_for(recipe: Recipe, path: str) -> Source | None:
    """Return the recipe's source that is at this path, or that contains it. In the latter case it is narrowed to it."""
    location = files.locate(path)
    for source in (*recipe.sources, *recipe.eval):
        source_location = files.locate(source.path).rstrip("/")
        if path == source.name or location == source_location:
            return source
        folders = (source_location + os.sep, f"hf://datasets/{source.path}/")
        if location.startswith(folders) or fnmatch(location, source_location):
            return source.model_copy(update={"path": path, "config": None, "split": None, "revision": None})
    return None


def show_source(terminal: Terminal, recipe: Recipe, path: str | None, line_ranges: Sequence[LineRange]) -> None:
    """Show the records on these lines, or else the first few. They come from `path`, or else from the whole recipe."""
    narrowed_recipe = _narrow_to(recipe, path) if path else recipe
    units = file_units(narrowed_recipe)
    job = make_job(narrowed_recipe.model_copy(update={"decontaminate": []}), units)
    picks = _pick_records(units, job, line_ranges)
    if recipe.sources:
        picks, curation = apply_searches(picks, recipe, job)
        if curation and not line_ranges:
            for line in curation_lines(curation):
                terminal.line(str(line))
    # To word a doubt, the start of the source is parsed as `prepare` does it. For lines that the user named, that
    # second parse is made only if their own records hint at one.
    if not line_ranges or any(hints_at_a_doubt(Tally(keys=pick.seen.keys)) for pick in picks):
        _show_doubt(terminal, job, units)

    vocabulary = None
    if job.model is None:
        say("These are the records as parsed. With --model, you see their tokens and what is trained.")
    else:
        vocabulary = load_vocabulary(job.model.files)
        for warning in builder_of(job).warnings():
            say(f"Warning: {warning}")
        terminal.legend()
    for pick in picks:
        terminal.write()
        record = pick.entry.record
        if isinstance(record, Reject):
            _show_refusal(terminal, pick, record)
        elif vocabulary is None:
            _show_untokenized(terminal, pick, record)
        else:
            _show_tokenized(terminal, pick, record, job, vocabulary)


def _narrow_to(recipe: Recipe, path: str) -> Recipe:
    source = source_for(recipe, path) or Source.model_validate({"path": path})
    return recipe.model_copy(update={"sources": [source], "eval": []})


def _pick_records(units: Sequence[Unit], job: Job, line_ranges: Sequence[LineRange]) -> list[PickedRecord]:
    if line_ranges:
        return [pick for line_range in line_ranges for pick in records_at(units, job, line_range)]
    picks = list(islice(first_records(units, job), _FIRST_RECORDS))
    if not picks:
        raise RaysftError(f"{job.recipe.sources[0].name} holds no records. Check the path.")
    return picks


def _show_doubt(terminal: Terminal, job: Job, units: Sequence[Unit]) -> None:
    doubt = find_early_doubt(job, units, _BYTES_SEARCHED_FOR_A_DOUBT)
    if doubt:
        terminal.line(
            "`raysft prepare` would stop, because this data can be read in more than one way. "
            f"The records below are read in the first of these ways. {doubt}",
            "yellow",
        )


def _show_refusal(terminal: Terminal, pick: PickedRecord, refusal: Reject) -> None:
    fate = "skipped" if isinstance(refusal, Skip) else "rejected"
    terminal.line(f"{pick.entry.source}:{pick.entry.line}  {fate} as {refusal}", "bold red")
    if terminal.detail == "brief":
        return
    if pick.similar_texts:
        for line in side_by_side(*pick.similar_texts):
            terminal.line(line)
    if pick.raw_line:
        text = pick.raw_line[:_LONGEST_RAW_LINE]
        if len(pick.raw_line) > len(text):
            text += f" … and {counted(len(pick.raw_line) - len(text), 'more character')}"
        terminal.text([ShownText(text)])


def _show_untokenized(terminal: Terminal, pick: PickedRecord, record: Record) -> None:
    terminal.heading(f"{pick.entry.source}:{pick.entry.line}  format {pick.format}")
    if terminal.detail != "brief":
        show_parsed(terminal, record)
    _show_dropped_turns(terminal, record.left_out or ())


def _show_tokenized(terminal: Terminal, pick: PickedRecord, record: Record, job: Job, vocabulary: Vocabulary) -> None:
    [outcome] = builder_of(job, pick.source).build([record])
    if outcome.refusal:
        _show_refusal(terminal, pick, outcome.refusal)
        if terminal.detail != "brief":
            show_parsed(terminal, record)
    for sample in outcome.samples:
        sample.source = pick.entry.source
        sample.line = pick.entry.line
    _show_in_layout(terminal, record, outcome.samples, job.recipe, vocabulary)
    _show_notes(terminal, outcome)


def _show_in_layout(
    terminal: Terminal, record: Record, samples: Sequence[Sample], recipe: Recipe, vocabulary: Vocabulary
) -> None:
    """Show the samples in the recipe's layout. If the user named none, a conversation tree is still drawn as a tree."""
    is_layout_named = "layout" in recipe.model_fields_set
    draws_own_tree = not is_layout_named and not OBJECTIVES[recipe.objective].has_groups and _has_branches(record)
    if recipe.layout == "tree":
        tree_capacity = recipe.pack_tokens
    elif draws_own_tree:
        tree_capacity = sys.maxsize
    else:
        tree_capacity = None
    show_samples(terminal, samples, vocabulary, tree_capacity=tree_capacity)
    if draws_own_tree and len(samples) > 1:
        flat_tokens = sum(len(sample.ids) for sample in samples)
        terminal.line(
            f"note: by default these samples are stored separately, in {flat_tokens:,} tokens. "
            "--layout flat shows them that way."
        )


def _has_branches(record: Record) -> bool:
    if not isinstance(record, Chat):
        return False
    return any(message.parent != index - 1 for index, message in enumerate(record.messages))


def _show_notes(terminal: Terminal, outcome: Outcome) -> None:
    if outcome.joinable:
        terminal.line("note: `concat_docs` joins this text with its neighbours, and then cuts it to length.")
    _show_dropped_turns(terminal, outcome.dropped)
    for note, count in Counter(outcome.notes).items():
        terminal.line(f"note: {note_line(note, count)}")
    lost_tokens = sum(loss.tokens for loss in outcome.lost)
    if lost_tokens:
        needed_length = max(loss.needed_length for loss in outcome.lost)
        terminal.line(
            f"note: the length limit loses {counted(lost_tokens, 'trainable token')}; "
            f"--max-length {needed_length} keeps them all."
        )


def _show_dropped_turns(terminal: Terminal, omissions: Iterable[Omission]) -> None:
    for reason, detail in omissions:
        terminal.line(f"a turn is dropped as {reason}: {detail}", "red")
