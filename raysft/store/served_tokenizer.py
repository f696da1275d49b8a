"""Give a store's tokenizer and templates the form in which a model is served with them.

`train` saves these files with its model, and an export hands them to another trainer.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import orjson

from raysft.rendering.jinja.keys import keys_read_by
from raysft.rendering.jinja.sandbox import SUPPLIED_VARIABLES
from raysft.store.reader import Store

TOKENIZER_JSON = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
DOCUMENT_FORMATS = {"text", "completion"}
"""No template renders these, and their samples end with the model's own EOS."""
_FORMATS_WITHOUT_TEMPLATE = DOCUMENT_FORMATS | {"segments", "tokens", "input-ids"}
_HIDDEN_SECRET = re.compile(r" \(checksum [0-9a-f]{8}\)")
"""The manifest has this after a text in which it hides a secret."""


class TemplateVariables(NamedTuple):
    """These are the recipe's `template_variables` that a template reads."""

    defaults: dict[str, Any]
    """The values that a served template takes unless a request gives others."""
    per_request: list[str]
    """The names of those that differ among the training sources, or whose value holds a secret."""


def tokenizer_files(store: Store) -> dict[str, bytes]:
    """Return the store's tokenizer and templates by file name, ready to be served."""
    contents, _ = served_tokenizer(store)
    return contents


def served_tokenizer(store: Store) -> tuple[dict[str, bytes], TemplateVariables]:
    """Return the files of `tokenizer_files`, and the variables of their templates."""
    contents = store.tokenizer_files()
    _make_content_tokens_ordinary(store, contents)
    variables = _template_variables(store, contents)
    set_in_templates(contents, variables.defaults)
    return contents, variables


def chat_sources(store: Store) -> list[dict[str, Any]]:
    """Return the recipe's training sources, apart from those that no template renders."""
    manifest = store.manifest
    tallies = manifest.statistics.get("sources", {})
    sources = []
    for source, info in zip(manifest.recipe.get("sources", ()), manifest.sources, strict=False):
        if not has_only_formats(tallies.get(info.name, {}), _FORMATS_WITHOUT_TEMPLATE):
            sources.append(source)
    return sources


def has_only_formats(tally: Mapping[str, Any], names: set[str]) -> bool:
    """Return whether this tally of a manifest counts only records of these formats."""
    formats = tally.get("formats", {})
    return bool(formats) and set(formats) <= names


def as_json_file(document: dict[str, Any]) -> bytes:
    """Return a tokenizer's JSON file. Read it with `json` too: orjson makes a float of a huge `model_max_length`."""
    return json.dumps(document, indent=2, ensure_ascii=False).encode()


def template_names(file_names: Iterable[str]) -> list[str]:
    return [name for name in file_names if name.endswith(".jinja")]


def _template_variables(store: Store, contents: Mapping[str, bytes]) -> TemplateVariables:
    """Return the variables that the store's templates were given. Where sources differ, the recipe's is the default."""
    recipe = store.manifest.recipe
    of_recipe = recipe.get("template_variables", {})
    of_sources = [of_recipe | source.get("template_variables", {}) for source in chat_sources(store)]
    of_sources = of_sources or [of_recipe]
    templates = [contents[name] for name in template_names(contents)]

    defaults = {}
    per_request = []
    for name in sorted({name for variables in of_sources for name in variables} - SUPPLIED_VARIABLES):
        if not any(_reads(template, name) for template in templates):
            continue
        values = [variables[name] for variables in of_sources if name in variables]
        if _HIDDEN_SECRET.search(repr([values, of_recipe.get(name)])):
            per_request.append(name)
        elif values.count(values[0]) == len(of_sources):
            defaults[name] = values[0]
        else:
            per_request.append(name)
            if name in of_recipe:
                defaults[name] = of_recipe[name]
    return TemplateVariables(defaults, per_request)


def set_in_templates(contents: dict[str, bytes], variables: Mapping[str, Any]) -> None:
    """Begin each template with a line that sets each of these variables that it reads. The lines print nothing.

    A request's own value wins. A special token, such as `eos_token`, is set outright, since a server always passes it.
    """
    for file_name in template_names(contents):
        config = orjson.loads(contents[TOKENIZER_CONFIG])
        template = contents[file_name]
        lines = []
        for name, value in variables.items():
            if not _reads(template, name):
                continue
            statement = f"{{%- set {name} = {value!r} %}}"  # Jinja reads Python's literals for JSON values.
            if name.endswith("_token") and config.get(name):
                lines.append(f"{statement}\n")
            else:
                lines.append(f"{{%- if {name} is not defined or {name} is none %}}{statement}{{%- endif %}}\n")
        contents[file_name] = "".join(lines).encode() + template


def _reads(template: bytes, name: str) -> bool:
    """Return whether the template takes this variable from its caller."""
    return name.isidentifier() and name in keys_read_by(template.decode()).variables


def _make_content_tokens_ordinary(store: Store, contents: dict[str, bytes]) -> None:
    """Make the added tokens that belong in content, such as `<think>`, ordinary.

    Decoding with `skip_special_tokens` would else hide them from a server's reasoning and tool-call parsers.
    """
    recipe = store.manifest.recipe
    ordinary_tokens = set(recipe.get("add_tokens", ())) & set(recipe.get("content_tokens", ()))
    if not ordinary_tokens:
        return
    for name in contents.keys() & {TOKENIZER_JSON, TOKENIZER_CONFIG}:
        document = json.loads(contents[name])
        _make_ordinary(document, ordinary_tokens)
        contents[name] = as_json_file(document)


def _make_ordinary(document: dict[str, Any], tokens: Collection[str]) -> None:
    """Change tokenizer.json or its config so that these tokens are not special."""
    for token in [*document.get("added_tokens", ()), *document.get("added_tokens_decoder", {}).values()]:
        if token["content"] in tokens:
            token["special"] = False
    for key in ("extra_special_tokens", "additional_special_tokens"):
        if isinstance(document.get(key), list):
            document[key] = [token for token in document[key] if token not in tokens]
