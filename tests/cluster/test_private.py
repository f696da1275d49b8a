import pytest

from raysft.cluster import private
from raysft.cluster.private import Private


@pytest.mark.parametrize("name", [name for name, value in vars(private).items() if isinstance(value, Private)])
def test_the_installed_ray_has_each_private_name_that_raysft_uses(name, capsys):
    assert getattr(private, name).get() is not None
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(("owner", "name"), [("ray._private.gone", "anything"), ("ray._private.node:Node", "gone")])
def test_one_that_is_gone_is_a_notice_once_and_the_work_goes_on(owner, name, capsys):
    gone = Private(owner, name, "keep quiet")
    for _ in range(2):
        with gone.replaced(pytest.fail):
            pass
    assert capsys.readouterr().err.count(f"this Ray has no {owner}.{name}, so raysft cannot keep quiet") == 1
