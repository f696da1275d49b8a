"""What parsing saw in a split beside its records. A caller who wants it hands an empty `Seen` to `parse_batches`."""

from collections import Counter
from dataclasses import dataclass, field

from raysft.accounting.tally import Counted


@dataclass
class Seen:
    formats: dict[str, str] = field(default_factory=dict)
    """The format of each file for which one was found."""
    keys: Counter[Counted] = field(default_factory=Counter)
    """The ledger counts unread keys and problems straight into this. It is the split's part of `Tally.keys`."""
