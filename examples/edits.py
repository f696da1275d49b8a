"""Transforms for `mix.yaml` and `jobs/recipes/tulu-3.yaml`. Each gives a row, a list of rows, or None to drop it."""

import re

_DISCLAIMER = re.compile(r"^As an AI\b[^.]*\.\s*")
_OTHER_MODEL = re.compile(r"\b(I am|I'm) (ChatGPT|Vicuna|Open ?Assistant)\b", re.IGNORECASE)


def tidy(row):
    """Remove an opening disclaimer from the answer."""
    return row | {"completion": _DISCLAIMER.sub("", row["completion"])}


def drop_other_identities(row):
    """Drop a chat in which any turn claims another model's name."""
    return None if _OTHER_MODEL.search(str(row)) else row
