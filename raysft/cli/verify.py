"""raysft verify"""

import click

from raysft.console import counted, printable, progress
from raysft.errors import RaysftError


@click.command("verify")
@click.argument("store", type=click.Path(readable=False))
def command(store: str) -> None:
    """Check every shard of STORE against its manifest.

    Reads the whole store, without Ray. Prints a line for each fault, and exits with 1 if there is any.

    \b
    Examples:
      raysft verify store
      raysft verify s3://bucket/stores/chats
    """
    from raysft.files import redact
    from raysft.store.reader import open_store
    from raysft.store.verify import faults

    opened = open_store(store)
    shards = opened.manifest.shards
    size = sum(shard.size for shard in shards)
    with progress("Verifying", size) as advance:
        found = list(faults(opened, advance))
    for fault in found:
        click.echo(printable(fault))
    if found:
        raise RaysftError(
            f"{redact(store)} has {len(found):,} {'fault' if len(found) == 1 else 'faults'}. Delete each damaged file, "
            "and repeat the store's `raysft prepare` command: it makes only what is missing."
        )
    packs = sum(shard.packs for shard in shards)
    held = f"{counted(len(shards), 'shard')}, {counted(packs, 'pack')}, {size / 1e6:,.1f} MB"
    click.echo(printable(f"{redact(store)} is sound: {held}."))
