from collections import Counter
from dataclasses import fields

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raysft.packing.bins import best_fit_decreasing
from raysft.packing.packs import pack_samples
from raysft.store.shards import from_table
from raysft.types import AnswerPart, Image, ImageSpan, Member, Sample
from tests.loading.stores import table_of


@st.composite
def drawn_samples(draw):
    samples = []
    for line in sorted(draw(st.lists(st.integers(1, 4), min_size=1, max_size=20))):
        ids = draw(st.lists(st.integers(0, 2), min_size=2, max_size=8))
        start = draw(st.integers(1, len(ids) - 1))
        target = (start, draw(st.integers(start + 1, len(ids))), draw(st.sampled_from([1.0, 0.5])))
        samples.append(
            Sample(np.array(ids, np.int32), [target], "file", line, draw(st.sampled_from([None, {"x": 2.0}])))
        )
    return samples


def described(samples):
    return sorted(
        repr((sample.ids.tolist(), sample.targets, sample.source, sample.line, sample.fields)) for sample in samples
    )


def weight_by_path(packs):
    weights = Counter()
    for pack in packs:
        paths = []
        position = 0
        for length, parent, weight in zip(pack.run_length, pack.run_parent, pack.run_weight, strict=True):
            path = paths[parent] if parent >= 0 else ()
            for token in pack.ids[position : position + length].tolist():
                path += (token,)
                weights[path] += float(weight)
            paths.append(path)
            position += length
    return +weights


@given(st.lists(st.integers(1, 20), max_size=60))
def test_best_fit_decreasing_fills_bins_as_the_obvious_search_does(lengths):
    fills = []
    for length in sorted(lengths, reverse=True):
        fitting = [fill for fill in fills if fill + length <= 20]
        if fitting:
            fills[fills.index(max(fitting))] += length
        else:
            fills.append(length)
    bins = best_fit_decreasing(lengths, 20)
    assert sorted(item for items in bins for item in items) == list(range(len(lengths)))
    assert sorted(sum(lengths[item] for item in items) for items in bins) == sorted(fills)


@pytest.mark.parametrize("layout", ["flat", "tree"])
@given(drawn_samples(), st.integers(8, 40), st.booleans(), st.booleans())
def test_packs_unfold_to_their_samples_and_conserve_every_weight(layout, samples, capacity, merge, ordered):
    packs = from_table(table_of(samples, capacity, layout, merge, ordered))
    assert all(len(pack.ids) <= capacity for pack in packs)
    assert described(sample for pack in packs for sample in pack.samples()) == described(samples)
    expected = Counter()
    for sample in samples:
        for position, weight in enumerate(sample.weights().tolist()):
            expected[tuple(sample.ids[: position + 1].tolist())] += weight
    assert weight_by_path(packs) == +expected
    if ordered:
        assert [member.line for pack in packs for member in pack.members] == [sample.line for sample in samples]


@given(drawn_samples())
def test_a_record_s_tree_holds_each_prefix_once(samples):
    [pack] = pack_samples(samples, 1000, "tree", merge_records=False)
    prefixes = {
        (sample.line, *sample.ids[:end].tolist()) for sample in samples for end in range(1, len(sample.ids) + 1)
    }
    assert len(pack.ids) == len(prefixes)


@pytest.mark.parametrize(("merge", "tokens"), [(True, 100 + 3 * 2), (False, 3 * 102)])
def test_records_share_a_long_system_prompt_unless_told_not_to(merge, tokens):
    records = [Sample(np.array([*range(100), 200 + n, 1], np.int32), [(100, 102, 1.0)], "file", n) for n in range(3)]
    assert sum(len(pack.ids) for pack in pack_samples(records, 1000, "tree", merge)) == tokens


def test_a_tree_that_is_too_large_is_cut_where_least_is_repeated():
    limbs = [[0, limb, *[7] * 10, leaf, leaf] for limb in (1, 2) for leaf in (3, 4)]
    packs = pack_samples([Sample(np.array(ids, np.int32), [(12, 14, 1.0)], "file", 1) for ids in limbs], 29, "tree")
    assert [len(pack.ids) for pack in packs] == [16, 16]


def test_every_field_of_a_sample_is_carried_into_a_pack_and_back():
    """The fields are copied by position, so a field that is added or moved has to fail here."""
    carried = {
        "targets": [(2, 3, 0.5)],
        "source": "file",
        "line": 7,
        "fields": {"x": 2.0},
        "group": 3,
        "score": 4.5,
        "part": AnswerPart(1),
        "images": [ImageSpan(0, 2, Image("a.png", 1, 1), 1)],
        "values": {"advantage": [0.25]},
        "place": 9,
    }
    assert {field.name for field in fields(Sample)} == {"ids", *carried}
    ids = np.arange(3, dtype=np.int32)
    sample = Sample(ids=ids, **carried)

    def fields_of(holder):
        return {name: getattr(holder, name) for name in carried}

    member = Member.of(sample, run=5)
    assert member == Member(run=5, **carried)
    assert fields_of(member.to_sample(ids)) == carried
    assert fields_of(sample.derived(ids, sample.targets)) == carried | {"values": None}


def test_samples_that_keep_their_order_fill_a_pack_to_its_last_token():
    samples = [
        Sample(np.arange(length, dtype=np.int32), [(1, length, 1.0)], "file", line)
        for line, length in enumerate([6, 4, 6, 5])
    ]
    assert [len(pack.ids) for pack in pack_samples(samples, 10, ordered=True)] == [10, 6, 5]


@pytest.mark.parametrize(("common", "tokens"), [(63, 2 * 65), (64, 64 + 2 * 2)])
def test_records_merge_once_they_have_64_tokens_in_common(common, tokens):
    records = [
        Sample(np.array([*range(common), 200 + line, 1], np.int32), [(common, common + 2, 1.0)], "file", line)
        for line in range(2)
    ]
    assert sum(len(pack.ids) for pack in pack_samples(records, 1000, "tree")) == tokens
