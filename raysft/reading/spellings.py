"""The keys that formats read, and other spellings of them: `Messages`, `toolCalls`, or a name that a recipe maps."""

import re
from collections.abc import Mapping
from typing import Any

_KNOWN = """
    messages interactions conversations conversation role from content text value tools available_tools functions
    tool_calls function_call tool_call_id name weight loss_weight loss train reasoning reasoning_content thinking
    only_last chat_template_kwargs system system_prompt instruction input context output response answer question
    history prompt completion prompt_ids completion_ids chosen rejected preferred_output non_preferred_output label
    kto_tag message_tree_id message_id parent_id replies lang rank deleted labels mask type dataset reward I-sample
    I-all image images audio audios video videos
"""
_NOT_A_LETTER = re.compile(r"[\W_]+")


def squeezed(name: str) -> str:
    return _NOT_A_LETTER.sub("", name).lower()


class Spellings:
    """Respells the keys that raysft knows, and leaves the others as they are."""

    def __init__(self, field_names: Mapping[str, str]) -> None:
        known = {squeezed(key): key for key in _KNOWN.split()}
        self._mapped = {squeezed(theirs): known.get(squeezed(ours), ours) for theirs, ours in field_names.items()}
        self._spellings = known | self._mapped
        self.maps_names = bool(field_names)
        self._renames: dict[tuple[str, ...], dict[str, str]] = {}

    def known(self, key: str) -> str | None:
        return self._spellings.get(squeezed(key))

    def respelled(self, row: dict[str, Any]) -> dict[str, Any]:
        """The row under raysft's keys and without nulls. It is the same object where nothing changes."""
        if None in row.values():
            row = {key: value for key, value in row.items() if value is not None}
        shape = tuple(row)
        renames = self._renames.get(shape)
        if renames is None:
            if len(self._renames) > 1000:
                self._renames.clear()
            renames = self._renames[shape] = self._renames_of(shape)
        if not renames:
            return row
        kept = {key: value for key, value in row.items() if key not in renames}
        return kept | {ours: row[theirs] for theirs, ours in renames.items()}

    def _renames_of(self, shape: tuple[str, ...]) -> dict[str, str]:
        """A name that the recipe maps wins over a key that is there already; a mere respelling does not."""
        named = {key: self.known(key) for key in shape if isinstance(key, str)}
        return {
            key: ours
            for key, ours in named.items()
            if ours and ours != key and (ours not in shape or squeezed(key) in self._mapped)
        }
