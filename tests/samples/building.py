"""Test helpers that put rows through the real parser and builder, with no Ray, and show their samples as text."""

from functools import cache

import numpy as np
from tokenizers import Tokenizer

from raysft.formats.context import context_of
from raysft.formats.load_recipe import load_recipe
from raysft.formats.row_parser import parse_record
from raysft.recipe.source import Source
from raysft.samples.builder import SampleBuilder
from raysft.tokenizing.model_files import load_model_files

UNSHOWN = ["system_dropped", "tools_dropped", "results_dropped"]
"""Harms that a test of masks allows, to see what the template makes of such a chat."""
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "The weather in a city.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Its name."}},
                "required": ["city"],
            },
        },
    }
]


def say(role, content, **keys):
    return {"role": role, "content": content, **keys}


def calls(*cities, content="", **keys):
    tool_calls = [
        {
            "id": f"call{city:0>5.5}",
            "type": "function",
            "function": {"name": "get_weather", "arguments": {"city": city}},
        }
        for city in cities
    ]
    return say("assistant", content, tool_calls=tool_calls, **keys)


def result(city, content):
    return say("tool", content, tool_call_id=f"call{city:0>5.5}", name="get_weather")


def node(role, text, *replies):
    return {"role": role, "text": text, "replies": list(replies)}


class Bench:
    def __init__(self, model, loaded=None, **keys):
        self.recipe = load_recipe(model=model, **keys)
        self.builder = SampleBuilder(loaded or load_model_files(self.recipe), self.recipe)
        self.context = context_of(Source(path="memory"), self.recipe)

    def parse(self, row):
        return parse_record(row, None, self.context)

    def __call__(self, row, slow=False):
        builder = self.builder.slow_twin if slow else self.builder
        return builder.build([self.parse(row)])[0]

    @property
    def tokenizer(self):
        return _tokenizer(self.builder.model.files["tokenizer.json"])

    def text(self, ids):
        return self.tokenizer.decode(np.asarray(ids).tolist(), skip_special_tokens=False)

    def turns(self, outcome):
        """Return the context and the target of everything that is trained."""
        return [
            (self.text(sample.ids[:start]), self.text(sample.ids[start:end]))
            for sample in outcome.samples
            for start, end, _ in sample.targets
        ]

    def targets(self, row):
        return [target for _, target in self.turns(self(row))]


@cache
def _tokenizer(data):
    return Tokenizer.from_buffer(data)


def plain(outcome):
    """Return an outcome in a form that can be compared."""
    samples = [(sample.ids.tolist(), sample.targets) for sample in outcome.samples]
    return samples, str(outcome.refusal), outcome.dropped, sorted(outcome.notes), outcome.lost


def template_file(folder, source):
    (folder / "template.jinja").write_text(source)
    return str(folder / "template.jinja")
