"""What every format needs beside the record: the recipe, and the names of keys and roles."""

from dataclasses import dataclass
from typing import Any

from raysft.errors import Reject
from raysft.reading.spellings import Spellings, squeezed
from raysft.recipe.schema import Recipe
from raysft.recipe.source import Source

_SPELLINGS = {
    "system": "system developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt bing bard bot model ai",
    "tool": "tool observation function function_response tool_response tool_result ipython",
    "function_call": "function_call tool_call",
}
_ROLES = {squeezed(spelling): role for role, spellings in _SPELLINGS.items() for spelling in spellings.split()}


@dataclass
class Context:
    recipe: Recipe
    keys: Spellings
    format: str | None
    """The format that the recipe names."""
    mapped_roles: dict[str, str]
    plain_roles: dict[str, str]
    """Exact spellings whose messages need no more than their text."""
    file: str = ""

    def role(self, given: Any, answers_user: bool = False) -> str:
        """`answers_user` only shapes the remedy for a role that is unknown."""
        if not isinstance(given, str):
            raise Reject("missing_field", "a message has no `role`. If it has another name, map it in `field_names`.")
        key = squeezed(given)
        role = self.plain_roles.get(given) or self.mapped_roles.get(key) or _ROLES.get(key)
        if role is None:
            mapping = f"{given:.60}: {'assistant' if answers_user else 'user'}"
            raise Reject(
                "unknown_role",
                f"the role {given!r:.60} is unknown. Map it in a --recipe, as in `role_names: {{{mapping}}}`.",
            )
        return role


def context_of(source: Source, recipe: Recipe) -> Context:
    options = recipe.for_source(source)
    mapped = {squeezed(theirs): _ROLES.get(squeezed(ours), ours) for theirs, ours in options.role_names.items()}
    roles = {given: mapped.get(squeezed(given)) or _ROLES[squeezed(given)] for given in [*_ROLES, *options.role_names]}
    plain = {given: role for given, role in roles.items() if role != "function_call"}
    return Context(recipe, Spellings(options.field_names), options.format, mapped, plain)
