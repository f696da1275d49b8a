"""These functions read a source as the pipeline does, but without Ray."""

from itertools import groupby

from tokenizers import Tokenizer

from raysft.errors import Reject
from raysft.formats.entries import parse_split
from raysft.formats.load_recipe import load_recipe
from raysft.formats.seen import Seen
from raysft.reading.listing import list_source
from raysft.reading.splits import read_splits
from raysft.reading.units import count_lines, plan_units, with_first_lines
from tests.support import write_jsonl


def planned(path, **keys):
    recipe = load_recipe(sources=[path], **keys)
    source = recipe.sources[0]
    units = plan_units(source, list_source(source), recipe)
    return list(with_first_lines(units, [count_lines(unit) for unit in units if unit.is_byte_range])), source, recipe


def splits(path, **keys):
    units, _, recipe = planned(path, **keys)
    return [split for unit in units for split in read_splits(unit, recipe)]


def entries(path, **keys):
    recipe = load_recipe(sources=[path], **keys)
    return [entry for split in splits(path, **keys) for entry in parse_split(split, recipe.sources[0], recipe)]


def formats(path, **keys):
    recipe = load_recipe(sources=[path], **keys)
    seen = Seen()
    for split in splits(path, **keys):
        list(parse_split(split, recipe.sources[0], recipe, seen=seen))
    return set(seen.formats.values()) or {"unknown"}


def records(path, **keys):
    """Return each record, or the reason for which it was refused."""
    return [
        entry.record.reason if isinstance(entry.record, Reject) else entry.record for entry in entries(path, **keys)
    ]


def parsed(folder, row, name="data.jsonl", **keys):
    """Return what becomes of one row that is alone in a file."""
    (entry,) = entries(write_jsonl(folder / name, [row]), **keys)
    return entry.record


def turns(chat):
    return [(message.role, message.content) for message in chat.messages]


def built(path, model, **keys):
    """Return the outcome of each record that parses, and the tokenizer."""
    from raysft.samples.builder import SampleBuilder
    from raysft.tokenizing.model_files import load_model_files

    recipe = load_recipe(model=model, **keys)
    loaded = load_model_files(recipe)
    kept = [record for record in records(path, **keys) if not isinstance(record, str)]
    tokenizer = Tokenizer.from_str(loaded.files["tokenizer.json"].decode())
    return SampleBuilder(loaded, recipe).build(kept), tokenizer


def marked(sample, tokenizer):
    """Return the sample's text, with what is trained in «guillemets»."""
    runs = groupby(zip(sample.ids.tolist(), sample.weights() > 0, strict=True), key=lambda token: token[1])
    texts = [(trained, tokenizer.decode([token for token, _ in run], False)) for trained, run in runs]
    return "".join(f"«{text}»" if trained else text for trained, text in texts)
