"""The context is what a format's parser gets beside the row. One context serves all the rows of a split.

Most parsers only hand it on to the functions of `chat/`. Those that need more use these parts of it:
- `context.recipe` has the user's settings.
- `context.keys.respelled(message)` puts an object within the row under raysft's keys. The row itself already is.
- `context.role(name)` turns a file's name for a role into raysft's.
- `context.ledger.unread("message", rest)` reports the keys of such an object that the parser did not read.
- `context.ledger.problems.add(name)` reports a problem that `accounting/table.py` declares.

`registry.py` says how to write a format.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from raysft.accounting.tally import Counted
from raysft.errors import Reject
from raysft.formats.ledger import Ledger
from raysft.formats.schemas import is_score_of, schemas_of
from raysft.reading.spellings import (
    ANSWERS,
    INNER_KEYS,
    INVERTED_KEYS,
    ROLES,
    WEIGHT_KEYS,
    Spellings,
    squeezed,
    yaml_key,
)
from raysft.recipe.schema import Recipe
from raysft.recipe.source import Source


@dataclass
class Context:
    # These are the same for a whole source.
    recipe: Recipe
    keys: Spellings
    """It respells the keys of records and of messages."""
    inner_keys: Spellings
    """It respells the keys of parts, calls and responses."""
    format: str | None
    """The format that the recipe names, if it names one."""
    mapped_roles: dict[str, str]
    """The recipe's `role_names`, by their squeezed spellings."""
    plain_roles: dict[str, str]
    """The role for each exact spelling whose messages need no more than their text."""
    allowed: frozenset[str]
    """The harms and doubts that the recipe allows."""
    trains_last: bool
    """The source trains only the last answer of each chat."""
    is_grouped_by_user: bool
    """The source's `group_by` says which rows make a record."""
    ledger: Ledger

    # These are set for each row, before it is parsed.
    file: str = ""
    row_keys: tuple[str, ...] = ()
    """The row's keys, as its file spells them."""
    finds_secrets: bool = True
    """The row must be searched for secrets. It is false where an earlier search has covered the row."""
    in_session_log: bool = False
    """The row is a path through an agent's session."""

    # Parsing fills these in as it goes through a record.
    shared: dict[str, Any] = field(default_factory=dict)
    """The tools and template variables that the record's messages give for the whole chat."""
    images: dict[str, str | bytes] = field(default_factory=dict)
    """The record's images, as it gives them, by the placeholder that stands for each in its text."""
    builtin_tools: set[str] = field(default_factory=set)
    """The names and types of the tools that the record's provider brings."""

    def start_record(self) -> None:
        """Forget all that was noted of the record before."""
        self.ledger.clear()
        self.shared.clear()
        self.images.clear()
        self.builtin_tools.clear()

    def is_known_score(self, key: str) -> bool:
        """Return whether the user's mapping or a known schema says that this key tells how good an answer is."""
        return self.keys.is_mapped_to(key) or is_score_of(schemas_of(self.row_keys), key)

    def respelled_inner(self, part: dict[str, Any]) -> dict[str, Any]:
        """Return a respelled copy of a part, a call or a response, to take keys out of."""
        return dict(self.inner_keys.respelled(part))

    def role(self, name: Any, answers_user: bool = False) -> str:
        """Return raysft's name for a role, or raise Reject.

        `answers_user` says that the message follows the user's. The remedy then takes it for the assistant's.
        """
        if not isinstance(name, str):
            raise Reject("missing_field", "a message has no `role`. If it has another name, map it in `field_names`.")
        squeezed_name = squeezed(name)
        role = self.plain_roles.get(name) or self.mapped_roles.get(squeezed_name) or ROLES.get(squeezed_name)
        if role is None:
            likely_role = "assistant" if answers_user else "user"
            raise Reject(
                "unknown_role",
                f"the role {name!r:.60} is unknown. Say in a --recipe whether it is the user, the assistant, the "
                f"system or a tool, as in `role_names: {{{yaml_key(name[:200])}: {likely_role}}}`.",
            )
        return role


def context_of(source: Source, recipe: Recipe, counts: Counter[Counted] | None = None) -> Context:
    """Return a new context for a source's rows. Its ledger adds to `counts`, if that is given."""
    options = recipe.for_source(source)
    keys = Spellings(options.field_names)
    # Of the recipe's names, only those for loss masks apply within a part or a call.
    mask_keys = (*WEIGHT_KEYS, *INVERTED_KEYS)
    mask_names = {file_key: key for file_key, key in options.field_names.items() if key in mask_keys}
    mapped_roles = {squeezed(name): ROLES.get(squeezed(role), role) for name, role in options.role_names.items()}
    # A user who maps a key to the answer has chosen it over the row's other answers.
    replaced_keys = ANSWERS if any(map(keys.is_mapped_to, ANSWERS)) else ()
    return Context(
        recipe=recipe,
        keys=keys,
        inner_keys=Spellings(mask_names, INNER_KEYS),
        format=options.format,
        mapped_roles=mapped_roles,
        plain_roles=_plain_roles([*ROLES, *options.role_names], mapped_roles),
        allowed=frozenset(options.allow),
        trains_last=(source.train_on or recipe.train_on) == "last",
        is_grouped_by_user=source.group_by is not None,
        ledger=Ledger(options.ignore_keys, replaced_keys, counts),
    )


def _plain_roles(names: list[str], mapped_roles: dict[str, str]) -> dict[str, str]:
    plain_roles = {}
    for name in names:
        role = mapped_roles.get(squeezed(name)) or ROLES[squeezed(name)]
        if role != "function_call":  # the text of such a message must be parsed as calls
            plain_roles[name] = role
    return plain_roles
