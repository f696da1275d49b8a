"""What parsing saw in a split, beside its records."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Seen:
    formats: dict[str, str] = field(default_factory=dict)
    """The format of each file, where one was found."""
    keys: Counter[str] = field(default_factory=Counter)
    """Counts of the records' keys. They are added up as `Tally.keys`."""
