"""One case of the differential test: a template, a recipe and some rows, from their bytes to their packs."""

import json
from collections import defaultdict
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pyarrow as pa

from raysft.formats.load_recipe import load_recipe
from raysft.preparing.plan import Job
from raysft.preparing.sinks import to_dataset
from raysft.preparing.split import process_split
from raysft.reading.excerpts import Excerpt
from raysft.reading.splits import make_split
from raysft.store.shards import from_table
from raysft.tokenizing.model_files import ModelFiles
from tests.differential.rows import Rows
from tests.differential.templates import drawn_template
from tests.samples.building import UNSHOWN
from tests.samples.conformance import VARIABLES, byte_tokenizer, names
from tests.support import stock_template

_jobs = count()


@dataclass
class Case:
    template: str
    keys: dict
    rows: list
    in_arrow: bool = False

    def job(self):
        """Return a job with a builder of its own, which has learned nothing yet."""
        recipe = load_recipe(sources=["rows"], model="own", allow=UNSHOWN, **self.keys)
        files = {"tokenizer.json": byte_tokenizer(self.template)}
        model = ModelFiles("own", files, {"default": self.template}, VARIABLES)
        return Job(recipe, model, {"number": next(_jobs)}, {"rows": []}, 1)

    def samples(self, job, numbers):
        """Return these rows' samples when they are prepared together in this order, by the row's number."""
        split = make_split(0, [self._excerpt([self.rows[number] for number in numbers])], 0)
        result = process_split(job, job.recipe.sources[0], split, {}, to_dataset)
        assert not result.tally.notes["audit_failed"]
        assert not [reject for reject in result.rejects if reject["reason"] == "internal_error"]
        samples = defaultdict(list)
        for _, table in result.shards:
            for pack in from_table(table):
                assert len(pack.ids) == pack.run_length.sum()
                for sample in pack.samples():
                    samples[numbers[sample.line - 1]].append(sample)
        return samples

    def _excerpt(self, rows):
        if not self.in_arrow:
            return Excerpt("rows", "lines", "\n".join(map(json.dumps, rows)).encode(), 1)
        batch = pa.RecordBatch.from_struct_array(pa.array(rows))
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        return Excerpt("rows", "arrow", sink.getvalue().to_pybytes(), 1)


def drawn_case(seed, template_name=None, size=12, endless=0.03):
    """With no name, the template is a stock one or a generated one. `endless` is the chance of such a chat."""
    dice = Rows(seed)
    if template_name is None and dice.random() < 0.5:
        template_name = dice.choice(names())
    template = Path(stock_template(template_name)).read_text() if template_name else drawn_template(dice)
    draw = dice.choice([dice.chat] * 5 + [dice.sharegpt, dice.alpaca, dice.pair_of_chats, dice.pair_of_texts])
    rows = [draw() for _ in range(size)]
    keys = {"layout": dice.choice(("flat", "tree")), "max_length": dice.choice((1200, 4096, 100_000))}
    if "chosen" in rows[0]:
        keys["objective"] = dice.choice(("sft", "preference", "preference", "binary"))
    elif dice.random() < 0.15:
        keys |= dice.choice(({"train_on": "last"}, {"overflow": "drop"}, {"reasoning": "drop"}))
    if "messages" in rows[0] and dice.random() < endless:
        rows[dice.randrange(len(rows))] = dice.endless_chat()
        keys["max_length"] = 1200
    if dice.random() < 0.5:
        rows = [{"id": number, **row, "source": "drawn at random"} for number, row in enumerate(rows)]
    return Case(template, keys, rows, in_arrow=dice.random() < 0.3)
