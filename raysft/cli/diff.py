"""`raysft diff` says how two stores differ."""

import json

import click

from raysft.cli.options import PATH_OR_URL
from raysft.console import say
from raysft.errors import UsageError


@click.command("diff")
@click.argument("old", type=PATH_OR_URL)
@click.argument("new", type=PATH_OR_URL)
@click.option("--json", "as_json", is_flag=True, help="Print the findings as one JSON object.")
@click.option("--to", type=PATH_OR_URL, metavar="FILE.html", help="Write the findings as a page too.")
def command(old: str, new: str, as_json: bool, to: str | None) -> None:
    """Show what changed between two stores.

    It compares their settings, tokenizers, templates and sources, and counts the records that are the same, added,
    removed or changed. Records are matched by their content, so one that only moved is the same. Examples show why a
    record went, and which of its tokens differ. It exits with 0 whether or not the stores differ.

    \b
    Examples:
      raysft diff old-store store
      raysft diff old-store store --to changes.html
      raysft diff old-store store --json | jq .records
    """
    from raysft import files
    from raysft.inspecting.diff import text
    from raysft.inspecting.diff.findings import diff_findings
    from raysft.inspecting.report.rendering import render_page, short_name
    from raysft.inspecting.terminal import Terminal
    from raysft.store.reader import open_store

    if to is not None:
        _check_page_name(to)
    findings = diff_findings(open_store(old), open_store(new))
    if as_json:
        click.echo(json.dumps(findings, indent=2))
    else:
        text.show_diff(Terminal(), findings)
    if to is not None:
        names = {f"{store}_name": short_name(findings[store]["path"]) for store in ("old", "new")}
        files.write_bytes(files.locate(to), render_page("diff.html", findings=findings, words=text, **names).encode())
        say(f"Wrote {files.redact(to)}.")


def _check_page_name(to: str) -> None:
    from raysft import files
    from raysft.store.row_files import extension_of

    existing = files.info(files.locate(to))
    if extension_of(to) not in (".html", ".htm") or (existing and existing.is_folder):
        raise UsageError(f"--to writes a page, so give it a file such as diff.html, and not {files.redact(to)}.")
