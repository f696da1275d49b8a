import pyarrow.parquet as pq
import pytest
from numpy import array, int32

from benchmarks.agreement import Disagreement, compare, trained, unpacked
from benchmarks.peers.packs import packed

END, NEWLINE = 2, 198
IDS = [1, 10, 11, 20, 21, END, NEWLINE, 12, 22, END, NEWLINE]


def sample(*spans, ids=IDS):
    return ids, [token if any(start <= at < end for start, end in spans) else -100 for at, token in enumerate(ids)]


OURS = trained([sample((3, 6), (8, 10))])


def test_the_same_turns_agree_however_they_are_shared_among_samples():
    compare(OURS, trained([sample((8, 10)), sample((3, 6), ids=IDS[:6])]))


def test_the_newline_after_a_turn_is_allowed_where_it_is_declared():
    compare(OURS, trained([sample((3, 7), (8, 11))], NEWLINE))


@pytest.mark.parametrize(
    ("theirs", "separator"),
    [
        pytest.param([sample((3, 7), (8, 11))], None, id="an undeclared newline"),
        pytest.param([sample((3, 6), (8, 10))], NEWLINE, id="a declared newline is missing"),
        pytest.param([sample((3, 7), (8, 11), ids=[*IDS[:-1], 99])], NEWLINE, id="another token for the newline"),
        pytest.param([sample((3, 5), (8, 9))], None, id="no end-of-turn token"),
        pytest.param([sample((2, 6), (8, 10))], None, id="a prompt token"),
        pytest.param([sample((3, 6))], None, id="a turn is missing"),
        pytest.param([sample((3, 6), (8, 10)), sample((3, 6))], None, id="a turn twice"),
        pytest.param([sample((3, 6), (8, 10), ids=[7, *IDS[1:]])], None, id="another context"),
        pytest.param([(IDS, [label + (label == 21) for label in sample((3, 6), (8, 10))[1]])], None, id="a label"),
        pytest.param([], None, id="nothing"),
    ],
)
def test_any_other_difference_fails(theirs, separator):
    with pytest.raises(Disagreement):
        compare(OURS, trained(theirs, separator))


def test_two_tools_that_train_nothing_do_not_agree():
    with pytest.raises(Disagreement, match="nothing"):
        compare(trained([sample()]), trained([sample()]))


def test_a_peers_packs_give_back_their_samples(tmp_path):
    samples = [sample((3, 6), ids=IDS[:7]), sample((8, 10))]
    table = packed([array(ids, int32) for ids, _ in samples], [array(labels) >= 0 for _, labels in samples])
    pq.write_table(table, tmp_path / "packs.parquet")
    assert len(table) == 1
    assert sorted(unpacked(tmp_path / "packs.parquet")) == samples
