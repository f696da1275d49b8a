"""A file through `validate` and through the builder, in this process, with its samples as text."""

import re
from dataclasses import dataclass
from functools import cache

import yaml
from tokenizers import Tokenizer

from raysft.accounting.notes import note_line
from raysft.accounting.tally import Tally
from raysft.errors import Reject
from raysft.formats.entries import parse_split
from raysft.formats.load_recipe import load_recipe
from raysft.formats.seen import Seen
from raysft.formats.unread import key_reports_as_json
from raysft.samples.builder import SampleBuilder
from raysft.store.unread import unread_lines
from raysft.tokenizing.model_files import load_model_files
from tests.reading.entries import marked, splits
from tests.support import stock_template

_BUILDER_KEYS = ("allow", "train_on", "reasoning", "special_tokens", "max_length")


@cache
def builder_for(model, template=None, **keys):
    path = template if template in (None, "steerlm") or "/" in template else stock_template(template)
    recipe = load_recipe(model=model, chat_template=path, **keys)
    return SampleBuilder(load_model_files(recipe), recipe)


@cache
def _decoder(data):
    return Tokenizer.from_buffer(data)


@dataclass
class Run:
    texts: list[str]
    """Each sample, with what is trained in «guillemets»."""
    samples: list
    problems: list[tuple[int, str, str]]
    """The line, reason and detail of each record or turn that is left out."""
    tally: Tally

    @property
    def trained(self):
        return [stretch for text in self.texts for stretch in re.findall("«(.*?)»", text, re.DOTALL)]

    @property
    def reasons(self):
        return [reason for _, reason, _ in self.problems]

    @property
    def unread(self):
        return {report["key"]: report for report in key_reports_as_json(self.tally)}

    @property
    def messages(self):
        """All that the user is told."""
        notes = [note_line(note, count) for note, count in self.tally.notes.items()]
        return "\n".join([*unread_lines(self.tally), *notes, *(f"{why}: {detail}" for _, why, detail in self.problems)])

    def remedy(self, key, number=0):
        """The recipe keys that a message suggests, read as a user who pastes them would have them read."""
        return yaml.safe_load(re.findall(rf"`({key}: [\[{{].*?[\]}}])`", self.messages)[number])


def run(path, model, template=None, **keys):
    recipe = load_recipe(sources=[path], **keys)
    builder = builder_for(model, template, **{key: keys[key] for key in _BUILDER_KEYS if key in keys})
    seen = Seen()
    result = Run([], [], [], Tally())
    for split in splits(path, **keys):
        for source, line, record in parse_split(split, recipe.sources[0], recipe, seen=seen):
            result.tally.counts["records"] += 1
            refusal = record
            if not isinstance(record, Reject):
                [outcome] = builder.build([record])
                [slow] = builder.slow_twin.build([record])
                assert [(sample.ids.tolist(), sample.targets) for sample in outcome.samples] == [
                    (sample.ids.tolist(), sample.targets) for sample in slow.samples
                ]
                result.samples += outcome.samples
                result.problems += [(line, *dropped) for dropped in outcome.dropped]
                result.tally.notes.update(outcome.notes)
                refusal = outcome.refusal
            if refusal:
                result.problems.append((line, refusal.reason, refusal.detail))
                kind = "rejected" if type(refusal) is Reject else "skipped"
                result.tally.add_reject(
                    {"source": source, "line": line, "kind": kind, "reason": refusal.reason, "detail": refusal.detail}
                )
    result.tally.keys.update(seen.keys)
    result.texts = [marked(sample, _decoder(builder.model.files["tokenizer.json"])) for sample in result.samples]
    return result
