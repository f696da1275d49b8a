import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from raysft.packing.packs import flat_bins, flat_pack
from raysft.store.shards import flat_table, to_table
from raysft.store.writer import count_shard
from raysft.types import Sample


@st.composite
def samples(draw):
    """With any number of targets, which may touch each other and the end."""
    weights = [0.0, *draw(st.lists(st.sampled_from([0.0, 1.0, 0.3]), min_size=1, max_size=6))]
    ends = np.cumsum([draw(st.integers(1, 2)) for _ in weights]).tolist()
    targets = [target for target in zip([0, *ends], ends, weights, strict=False) if target[2]]
    ids, fields = np.arange(ends[-1], dtype=np.int32) + draw(st.integers(0, 99)), st.sampled_from([None, {"x": 2.0}])
    return Sample(ids, targets, draw(st.sampled_from(["a", "é.jsonl"])), draw(st.integers(1, 2**40)), draw(fields))


@given(st.lists(samples(), min_size=1, max_size=8), st.integers(14, 40), st.booleans())
def test_flat_packs_laid_out_at_once_are_those_laid_out_one_by_one(made, capacity, ordered):
    bins = flat_bins(made, capacity, ordered)
    table = flat_table(bins)
    table.validate(full=True)
    assert table.equals(to_table(list(map(flat_pack, bins))))
    shard = count_shard(table, "source", "train")
    assert (shard.packs, shard.samples) == (len(bins), len(made))
    assert shard.tokens == sum(one.length for one in made)
    assert shard.trained_tokens == sum(one.trained_tokens for one in made)
