"""`raysft verify` checks a store's files against its manifest."""

import click

from raysft.cli.options import store_argument
from raysft.console import counted, printable, progress, size_text
from raysft.errors import RaysftError


@click.command("verify")
@store_argument
def command(store: str) -> None:
    """Check a store for missing or damaged files.

    It reads the whole store, without Ray, and compares each file with the manifest. It prints a line for each fault,
    and exits with 1 if there is any.

    \b
    Examples:
      raysft verify store
      raysft verify s3://bucket/stores/chats
    """
    from raysft.files import redact
    from raysft.store.reader import open_store
    from raysft.store.verify import faults

    opened_store = open_store(store)
    shards = opened_store.manifest.shards
    size = sum(shard.size for shard in shards)
    with progress("Verifying", size) as advance:
        store_faults = list(faults(opened_store, advance))
    for fault in store_faults:
        click.echo(printable(fault))
    if store_faults:
        raise RaysftError(
            f"{redact(store)} has {counted(len(store_faults), 'fault')}. Delete each damaged file, "
            "and repeat the store's `raysft prepare` command: it makes only what is missing."
        )
    packs = sum(shard.packs for shard in shards)
    contents = f"{counted(len(shards), 'shard')}, {counted(packs, 'pack')}, {size_text(size)}"
    click.echo(printable(f"{redact(store)} is sound: {contents}."))
