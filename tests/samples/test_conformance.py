import pytest

from tests.samples import conformance


@pytest.mark.parametrize("name", conformance.names())
def test_a_stock_template_trains_each_message_and_its_stop_token(name):
    verdict = conformance.check(name)
    assert not verdict.refused
    for kind in ("plain", "multi-turn", "multi-byte", "whitespace-edged"):
        assert verdict.said[kind] <= {"prompt_not_prefix"}, kind
