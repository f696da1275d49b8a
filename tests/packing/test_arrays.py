"""Packing on arrays gives what its slow twins give, which take one sample at a time."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raysft
from raysft.packing.packs import flat_pack, pack_samples
from raysft.samples.columns import SampleColumns
from raysft.samples.prefixes import Prefixes
from raysft.samples.scored.group_counts import answers_of, best_answers, count_groups, pairs_of
from raysft.samples.sharing import SharedSample, common_length
from raysft.store.checks import PackLimits, fault_in
from raysft.store.shards import from_table
from raysft.store.writer import count_shard
from raysft.types import AnswerPart, Image, ImageSpan, Sample
from tests.loading.stores import table_of


@st.composite
def drawn_sample(draw):
    """A sample with any number of targets, which may touch each other and the end."""
    weights = [0.0, 1.0, *draw(st.lists(st.sampled_from([0.0, 1.0, 0.3]), max_size=5))]
    ends = np.cumsum([draw(st.integers(1, 2)) for _ in weights]).tolist()
    targets = [target for target in zip([0, *ends], ends, weights, strict=False) if target[2]]
    ids = np.arange(ends[-1], dtype=np.int32) + draw(st.integers(0, 99))
    fields = st.sampled_from([None, {"x": 2.0}])
    return Sample(ids, targets, draw(st.sampled_from(["a", "é.jsonl"])), draw(st.integers(1, 2**40)), draw(fields))


def token_by_token(pack):
    starts = (np.cumsum(pack.run_length) - pack.run_length)[pack.run_parent < 0]
    members = []
    for member in pack.members:
        stretches = [(start, end) for start, end, _ in member.targets]
        members.append((member.source, member.line, member.fields, stretches))
    return pack.ids.tolist(), pack.run_weight.repeat(pack.run_length).tolist(), starts.tolist(), members


@given(st.lists(drawn_sample(), min_size=1, max_size=8), st.integers(14, 40), st.booleans())
def test_flat_packs_laid_out_at_once_are_those_laid_out_one_by_one(samples, capacity, ordered):
    table = table_of(samples, capacity, ordered=ordered)
    table.validate(full=True)
    assert fault_in(table, PackLimits(capacity, capacity, 200)) is None
    for place, sample in enumerate(samples):
        sample.place = place
    bins = [
        [samples[member.place] for member in pack.members] for pack in pack_samples(samples, capacity, ordered=ordered)
    ]
    assert list(map(token_by_token, from_table(table))) == [token_by_token(flat_pack(of_pack)) for of_pack in bins]
    shard = count_shard(table, "source", "train")
    assert (shard.packs, shard.samples) == (len(bins), len(samples))
    assert shard.tokens == sum(sample.length for sample in samples)
    assert shard.trained_tokens == sum(sample.trained_tokens for sample in samples)


@st.composite
def sliced_samples(draw):
    """Slices of one array, which has few distinct ids, so that they share both slices and tokens."""
    ids = np.array(draw(st.lists(st.sampled_from([1, 1, 1, 2, 256]), min_size=40, max_size=40)), np.int32)
    one_slice = st.tuples(st.sampled_from([0, 0, 5, 20]), st.integers(1, 20))
    samples = []
    for slices in draw(st.lists(st.lists(one_slice, min_size=1, max_size=3), min_size=1, max_size=12)):
        samples.append(SharedSample.of([(ids, start, start + length) for start, length in slices], []))
    return samples


@given(sliced_samples(), st.data())
def test_samples_are_sorted_as_their_bytes_are_within_each_scope(samples, data):
    scopes = np.cumsum([data.draw(st.sampled_from([0, 0, 0, 1])) for _ in samples])
    order, shared = Prefixes(SampleColumns.of(samples)).sort(scopes)
    wanted = sorted(range(len(samples)), key=lambda index: (scopes[index], samples[index].key()))
    assert order.tolist() == wanted
    alike = [common_length(samples[a], samples[b]) if scopes[a] == scopes[b] else 0 for a, b in pairwise(wanted)]
    assert shared.tolist() == [0, *alike]


def test_equal_ids_are_shared_only_up_to_images_that_differ():
    def seeing(name):
        return Sample(np.arange(9, dtype=np.int32), [(8, 9, 1.0)], images=[ImageSpan(3, 6, Image(name, 1, 1), 1)])

    order, shared = Prefixes(SampleColumns.of(list(map(seeing, "bab")))).sort(np.zeros(3, int))
    assert (order.tolist(), shared.tolist()) == ([1, 0, 2], [0, 3, 9])


@given(st.lists(st.lists(st.tuples(st.integers(-1, 2), st.integers(2, 5), st.integers(1, 2)), min_size=1, max_size=3)))
def test_groups_are_counted_as_their_answers_are_one_by_one(groups):
    samples = []
    for group, answers in enumerate([[(1, 3, 1)], *groups]):
        for number, (score, length, count) in enumerate(answers):
            for part in range(count):
                sample = Sample(np.arange(length, dtype=np.int32) + part, [(1, length, 1.0)], "a", group // 2)
                sample.group = group
                sample.score = float(score)
                sample.part = AnswerPart(number, closes=part == count - 1)
                samples.append(sample)
    wanted = Counter()
    for group in answers_of(samples):
        pairs = pairs_of(group)
        wanted.update(train=1, answers=len(group), pairs=len(pairs), good=len(group) == 1 and group[0].score > 0)
        wanted["longer"] += sum(better.tokens > worse.tokens for better, worse in pairs)
    assert count_groups(SampleColumns.of(samples), "train") == +wanted
    table = table_of(samples, 30, "tree")
    for pack, count, best in zip(
        from_table(table), *table.select(["groups", "best_tokens"]).to_pydict().values(), strict=True
    ):
        pack_groups = answers_of(list(pack.members))
        assert list(dict.fromkeys(member.group for member in pack.members)) == list(range(count))
        assert best == sum(answer.tokens for group in pack_groups for answer in best_answers(group))


@pytest.mark.parametrize("layout", ["flat", "tree"])
def test_a_caller_s_ids_may_be_a_list_and_a_pack_s_can_be_written(layout):
    [pack] = raysft.pack([Sample([1, 2, 3], [(1, 3, 1.0)])], 16, layout)
    pack.ids[0] = 4
    assert pack.ids.tolist() == [4, 2, 3]
    with pytest.raises(raysft.RaysftError, match="has no tokens"):
        raysft.pack([Sample(np.zeros(0, np.int32), [])], 16, layout)
