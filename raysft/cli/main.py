"""The entry point of `raysft`. It finds the subcommand, and turns a failure into a message and an exit status."""

import atexit
import gc
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

import click

from raysft import __version__
from raysft.cluster.signals import TERMINATED, handling
from raysft.console import say, verbose
from raysft.errors import RaysftError, UsageError

COMMANDS = [
    "prepare",
    "train",
    "evaluate",
    "score",
    "export",
    "batches",
    "convert",
    "validate",
    "inspect",
    "report",
    "diff",
    "verify",
    "schema",
]
"""The subcommands, in the order of `--help`. Each is the `command` of the module of that name in this package."""

_INTERRUPTED = 128 + signal.SIGINT


class _LazyGroup(click.Group):
    """This group imports a subcommand's module only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"raysft.cli.{cmd_name}").command
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__)
def cli() -> None:
    """Turn raw fine-tuning data into exactly the batches a model should see.

    `raysft prepare` writes a store, which is a folder of tokenized and packed data. The other commands check your
    data before that, or read the store. `raysft COMMAND --help` describes each.

    \b
    Examples:
      raysft inspect chats.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct
      raysft prepare chats.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --out store
      raysft train store --out run

    \b
    To turn on completion in bash, run this. Other shells take zsh_source or fish_source.
      eval "$(_RAYSFT_COMPLETE=bash_source raysft)"
    """


def main(arguments: Sequence[str] | None = None) -> None:
    # Collecting among the objects that imports make, and again at exit, would cost a short run over a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    was_terminated = False

    def interrupt_once(signal_number: int, frame: object) -> None:
        nonlocal was_terminated
        if not was_terminated:  # a second SIGTERM must not cut the cleanup short
            was_terminated = True
            raise KeyboardInterrupt

    try:
        with handling(signal.SIGTERM, interrupt_once):
            cli.main(arguments, prog_name="raysft", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        say("Interrupted. Finished work is kept: run the same command again to go on.")
        sys.exit(TERMINATED if was_terminated else _INTERRUPTED)
    except (RaysftError, OSError) as error:
        from raysft.accounting.secrets import without_secrets
        from raysft.files import redact

        if verbose():
            raise
        say(f"error: {without_secrets(redact(str(error)))}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
