"""Gather what the report of a store shows.

Each `_..._variables` function returns what some sections of the template page.html need.
"""

import base64
import io
import json
import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from raysft.accounting.funnel import funnel, is_curated
from raysft.accounting.tally import Tally
from raysft.inspecting.curation import pair_title, stored_curation_summary
from raysft.inspecting.findings import length_findings, problem_findings
from raysft.inspecting.report.charts import group_bars, histogram_buckets, record_waterfall, token_waterfall
from raysft.inspecting.report.differences import compare_texts
from raysft.inspecting.report.rendering import render_page, short_name
from raysft.inspecting.report.survey import FILL_BUCKETS, evenly_spaced, pick_packs, survey_store
from raysft.inspecting.vocabulary import load_vocabulary
from raysft.inspecting.worst import worst_records
from raysft.loading.mix_summary import epoch_findings, weight_notes
from raysft.loading.plan import Plan
from raysft.store.reader import Store
from raysft.store.summary import advice_lines, groups_text
from raysft.types import Member, Sample

_PACKS_DRAWN = 12
_WORST_RECORDS = 12
_MOST_THUMBNAILS = 8
_THUMBNAIL_SIZE = (192, 192)


class _Thumbnail(NamedTuple):
    title: str
    data_uri: str


def report_html(store: Store, samples: int = 48) -> str:
    """Return the HTML of a store's report, which shows up to this many samples."""
    tally = Tally.from_json(store.manifest.statistics["total"])
    return render_page(
        "page.html",
        **_overview_variables(store, tally),
        **_curation_variables(store, tally),
        **_histogram_variables(store, tally),
        **_mix_variables(store),
        **_sample_variables(store, samples),
    )


def _overview_variables(store: Store, tally: Tally) -> dict[str, Any]:
    recipe = store.manifest.recipe
    counts = store.counts
    return {
        "store_name": short_name(store.path),
        "store": store,
        "recipe": recipe,
        "recipe_text": json.dumps(recipe, indent=2, ensure_ascii=False),
        "counts": counts,
        "tally": tally,
        "notes": advice_lines(tally, counts["trained_tokens"], recipe, counts),
        "record_bars": record_waterfall(counts["records"], funnel(tally)),
        "token_bars": token_waterfall(store, tally),
        "problems": problem_findings(tally),
        "groups": groups_text(tally.groups),
        "group_bars": group_bars(tally.groups),
    }


def _curation_variables(store: Store, tally: Tally) -> dict[str, Any]:
    curation = stored_curation_summary(store.manifest)
    bars_by_source = {}
    for source in curation["funnels"]:
        bars_by_source[source["name"]] = record_waterfall(source["records"], source["steps"])
    pairs = []
    for pair in curation["pairs"]:
        pairs.append({"title": pair_title(pair), "texts": compare_texts(pair["text"], pair["matches"]["text"])})
    return {
        "is_curated": is_curated(tally) or bool(curation["benchmarks"]),
        "funnels": bars_by_source,
        "benchmarks": curation["benchmarks"],
        "pairs": pairs,
    }


def _histogram_variables(store: Store, tally: Tally) -> dict[str, Any]:
    survey = survey_store(store)
    lengths = length_findings(tally, store.counts["trained_tokens"], store.max_length)
    width = lengths["bucket"]
    samples_by_length = {math.ceil(bucket["up_to"] / width): bucket["samples"] for bucket in lengths["histogram"]}
    packs_by_fill = {FILL_BUCKETS: 0, **survey.packs_by_fill}  # the axis always goes up to 100%
    return {
        "lengths": lengths,
        "length_buckets": histogram_buckets(samples_by_length, width, store.max_length),
        "trained_buckets": histogram_buckets(survey.samples_by_trained_tokens, width, store.max_length),
        "fill_buckets": histogram_buckets(packs_by_fill, 100 // FILL_BUCKETS, 100),
        "surveyed_packs": survey.packs,
    }


def _mix_variables(store: Store) -> dict[str, Any]:
    sources = Plan(store, 1).sources
    return {
        "mix": epoch_findings(sources),
        "weight_notes": weight_notes(sources),
        "formats": {source: list(tally["formats"]) for source, tally in store.manifest.statistics["sources"].items()},
    }


def _sample_variables(store: Store, most_samples: int) -> dict[str, Any]:
    packs = pick_packs(store, most_samples)
    scoring_model, records = worst_records(store, load_vocabulary(store.tokenizer_files()), _WORST_RECORDS)
    return {
        "shown_packs": packs,
        "drawn_packs": evenly_spaced(packs, _PACKS_DRAWN),
        "scoring_model": scoring_model,
        "worst_records": records,
        "thumbnails": partial(_thumbnails, store),
    }


def _thumbnails(store: Store, samples: Iterable[Sample | Member]) -> Iterator[_Thumbnail]:
    """Yield a thumbnail of each of the first few images in these samples."""
    decoder = store.decoder()
    if not decoder:
        return
    images = list(dict.fromkeys(span.image for sample in samples for span in sample.images))
    for image in images[:_MOST_THUMBNAILS]:
        picture = decoder.picture(image).convert("RGBA")
        picture.thumbnail(_THUMBNAIL_SIZE)
        file = io.BytesIO()
        picture.save(file, "WEBP")
        encoded = base64.b64encode(file.getvalue()).decode()
        yield _Thumbnail(f"image {image.name[:8]}", f"data:image/webp;base64,{encoded}")
