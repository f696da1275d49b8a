"""The keys that no format read, from a tally's `keys`."""

from typing import Any

from raysft.store.tally import Tally


def unread(tally: Tally) -> list[dict[str, Any]]:
    return [{"key": key, "count": count} for key, count in tally.keys.most_common()]


def unread_lines(tally: Tally) -> list[str]:
    return [f"`{one['key']}` is not read, in {one['count']:,} records." for one in unread(tally)]
