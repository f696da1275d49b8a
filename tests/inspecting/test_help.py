"""Help is quick because it imports little, its examples are real, and the shell completes."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import click
import pytest

from raysft.cli.main import COMMANDS, cli

PATHS = [[], *([name] for name in COMMANDS), ["convert", "steerlm"]]
ALL_HELP = """
import contextlib, io, sys
before = set(sys.modules)
from raysft.cli.main import main
for path in {paths}:
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        main([*path, "--help"])
    assert "Usage:" in shown.getvalue()
print(*{{name.partition(".")[0] for name in set(sys.modules) - before}} - sys.stdlib_module_names)
"""


def test_no_help_imports_any_library_but_click():
    done = subprocess.run([sys.executable, "-c", ALL_HELP.format(paths=PATHS)], capture_output=True, text=True)
    assert set(done.stdout.split()) == {"click", "raysft"}, done.stderr


@pytest.mark.parametrize("path", PATHS, ids=" ".join)
def test_help_gives_examples_that_the_command_accepts(raysft, path):
    examples = re.findall(r"(?m)^ {4}raysft ([^|>\n]*)", raysft(*path, "--help").out)
    assert examples
    for example in examples:
        words, command = shlex.split(example), cli
        assert words[: len(path)] == path
        while isinstance(command, click.Group):
            command = command.get_command(click.Context(command), words.pop(0))
        command.make_context("raysft", words)


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is not on PATH")
def test_bash_completes_commands_flags_and_choices():
    script = """eval "$(_RAYSFT_COMPLETE=bash_source raysft)"
    for line in "raysft ins" "raysft validate --max-r" "raysft prepare --layout t"; do
        COMP_WORDS=($line) COMPREPLY=()
        COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        _raysft_completion raysft
        echo "${COMPREPLY[@]}"
    done"""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=os.environ | {"PATH": path})
    assert done.stdout.splitlines() == ["inspect", "--max-rejects", "tree"], done.stderr


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_get_a_script(raysft, monkeypatch, shell):
    monkeypatch.setenv("_RAYSFT_COMPLETE", f"{shell}_source")
    assert f"_RAYSFT_COMPLETE={shell}_complete" in raysft().out
