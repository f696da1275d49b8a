"""`raysft report` writes an HTML page about a store."""

import click

from raysft.cli.options import PATH_OR_URL, store_argument
from raysft.console import printable
from raysft.errors import UsageError


@click.command("report")
@store_argument
@click.option(
    "--out", "--to", type=PATH_OR_URL, help="Write to this file, or with - to stdout.  [default: STORE/report.html]"
)
@click.option(
    "--samples", type=click.IntRange(0), default=48, show_default=True, help="Include this many samples in the page."
)
def command(store: str, out: str | None, samples: int) -> None:
    """Write an HTML page about a store, and print its path.

    The page shows how many records were kept, what was left out and why, the samples' lengths, the mix of sources,
    how full the packs are, and some samples with their loss masks. It is one file and needs no network. It contains
    some of your data, so take care where you share it.

    \b
    Examples:
      raysft report store
      raysft report s3://bucket/stores/chats --out chats.html --samples 200
    """
    from raysft import files
    from raysft.inspecting.report.page import report_html
    from raysft.store.reader import open_store

    opened_store = open_store(store)
    if out == "-":
        click.echo(report_html(opened_store, samples).encode(), nl=False)
        return
    location = files.locate(out) if out else files.join(opened_store.path, "report.html")
    existing = files.info(location)
    if existing and existing.is_folder:
        raise UsageError(f"{out} is a folder. Give --out the name of a file, such as report.html.")
    files.write_bytes(location, report_html(opened_store, samples).encode())
    click.echo(printable(files.redact(location)))
