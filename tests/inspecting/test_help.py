"""Help is in whole sentences, is quick because it imports little, and has real examples. The shell completes."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import click
import pytest

from raysft.cli.main import cli


def commands_under(command, path=()):
    yield path, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands_under(command.get_command(context, name), (*path, name))


COMMAND_AT = dict(commands_under(cli))
PATHS = [list(path) for path in COMMAND_AT]
SENTENCES = re.compile(r"[A-Z][a-z-]+,?( \S+){2,}(?<!\.)\.")
OPENS_A_FRAGMENT = re.compile(r"(A|An|The|For|Per|In|By|Between|How|What|Where|Whether|Which)\b")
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
def test_a_command_and_each_of_its_options_are_described_by_whole_sentences(path):
    command = COMMAND_AT[tuple(path)]
    descriptions = {"the summary": command.help.partition("\n\n")[0]}
    for option in command.params:
        if isinstance(option, click.Option):
            descriptions[option.opts[0]] = re.sub(r"  \[default: .*\]$", "", option.help or "")
    for name, description in descriptions.items():
        assert SENTENCES.fullmatch(description), f"{name} is not a sentence: {description!r}"
        assert not OPENS_A_FRAGMENT.match(description), f"{name} should begin with a verb: {description!r}"


@pytest.mark.parametrize("group", [(), ("convert",)], ids=" ".join)
def test_no_summary_is_cut_off_in_a_list_of_commands(raysft, monkeypatch, group):
    monkeypatch.setenv("COLUMNS", "80")
    listing = raysft(*group, "--help").out.partition("Commands:\n")[2]
    listed = dict(line.split(maxsplit=1) for line in listing.splitlines())
    subcommands = {path[-1]: command for path, command in COMMAND_AT.items() if path and path[:-1] == group}
    assert listed == {name: command.help.partition("\n\n")[0] for name, command in subcommands.items()}


@pytest.mark.parametrize("path", PATHS, ids=" ".join)
def test_help_gives_examples_that_the_command_accepts(raysft, path):
    examples = re.findall(r"(?m)^ {4}raysft ([^|>\n]*)", raysft(*path, "--help").out)
    assert examples
    for example in examples:
        words = shlex.split(example)
        command = cli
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
