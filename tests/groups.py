"""Stores of groups: made without Ray, and read back as text."""

import re

from tokenizers import Tokenizer

from raysft.formats.load_recipe import load_recipe
from raysft.preparing.prepare import prepare_store
from raysft.samples.scored.group_counts import answers_of
from tests.reading.entries import marked


def prepared(out, sources, model, objective="preference", **keys):
    recipe = load_recipe(sources=sources, model=model, out=str(out), objective=objective, **keys)
    return prepare_store(recipe, prefer_here=True)


def scored(store, whole=False):
    """Each group, by line, as the score and the trained text of each answer. `whole` gives its samples' text."""
    tokenizer, samples = Tokenizer.from_buffer(store.tokenizer_files()["tokenizer.json"]), list(store.samples())

    def text(answer):
        every = "".join(marked(samples[at], tokenizer) for at in answer.samples)
        return every if whole else "".join(re.findall("«(.*?)»", every, re.DOTALL))

    def place(group):
        first = samples[group[0].samples[0]]
        return first.line, first.targets[0][0], -group[0].score

    return [[(answer.score, text(answer)) for answer in group] for group in sorted(answers_of(samples), key=place)]


def reasons(store):
    return [entry["reason"] for entry in sorted(store.rejects(), key=lambda entry: entry["line"])]
