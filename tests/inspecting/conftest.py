import re
from typing import NamedTuple

import pytest

from raysft.cli.main import main
from raysft.formats.load_recipe import load_recipe
from raysft.preparing.prepare import prepare_store


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def trained(self):
        """Return the text between the marks of trained tokens."""
        return re.findall("⟦(.*?)⟧", self.out.partition("\n")[2])


@pytest.fixture
def raysft(capsys, tmp_path, monkeypatch):
    """Return a function that runs the command in this process, in the test's own folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        try:
            main([str(argument) for argument in arguments])
            status = 0
        except SystemExit as stop:
            status = stop.code
        return Done(status, *capsys.readouterr())

    return run


@pytest.fixture
def prepared(tiny_tokenizer, tmp_path, monkeypatch):
    """Return a function that prepares `store` in the test's own folder, without Ray."""
    monkeypatch.chdir(tmp_path)

    def prepare(*sources, **keys):
        keys = {"model": tiny_tokenizer, "out": "store", "max_length": 96, **keys}
        return prepare_store(load_recipe(sources=list(sources), **keys), prefer_here=True)

    return prepare
