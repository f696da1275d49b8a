"""Make the tokenizer folder of an export, and say how it differs from the model's own tokenizer.

Trainers learn where a turn ends only from a tokenizer's EOS, so the exported tokenizer has the end-of-turn token there.
"""

import json
from dataclasses import dataclass

import orjson

from raysft.interop.exports.make_model import STOP_IDS
from raysft.store.reader import Store
from raysft.store.served_tokenizer import (
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
    as_json_file,
    set_in_templates,
    template_names,
    template_variables,
    tokenizer_files,
)

TOKENIZER = "tokenizer"
TEMPLATE = "chat_template.jinja"
_DOCUMENT_FORMATS = {"text", "completion"}
"""No template renders these, and their samples end with the model's own EOS."""


@dataclass(frozen=True)
class TokenizerFacts:
    """These decide which settings give the exported tokenizer to a trainer."""

    mistral_file: str | None = None
    """The folder's only file, if that is mistral-common's. transformers does not read it."""
    templates: tuple[str, ...] = ()
    """The names of the Jinja files."""
    has_other_template: bool = False
    """The recipe chose the template, or set its variables."""
    unsettled_variables: tuple[str, ...] = ()
    added_tokens: int = 0
    eos_id: int | None = None
    new_eos: str | None = None
    """The end-of-turn token, if it has taken the place of the model's EOS."""
    has_more_stops: bool = False
    """Some turns end with yet another token, as a turn of tool calls may."""
    has_processor: bool = False
    """The model has a processor, which has its own copy of the template. A store of text lacks its files."""

    @property
    def is_the_model_s(self) -> bool:
        return not (self.has_other_template or self.added_tokens or self.new_eos)

    @property
    def is_enough(self) -> bool:
        """Whether the tokenizer holds all that has changed, so that the model's other files can stay as they are."""
        return not (self.has_processor or self.has_more_stops)


def exported_tokenizer(store: Store) -> tuple[dict[str, bytes], TokenizerFacts]:
    """Return the files of an export's tokenizer folder by name, and the facts about them."""
    contents = tokenizer_files(store)
    if TOKENIZER_JSON not in contents:
        return contents, TokenizerFacts(mistral_file=next(iter(contents)))

    config = json.loads(contents[TOKENIZER_CONFIG])
    tokens = {token["id"]: token["content"] for token in orjson.loads(contents[TOKENIZER_JSON])["added_tokens"]}
    model_eos = config.get("eos_token")
    model_eos_id = next((token_id for token_id, token in tokens.items() if token == model_eos), None)

    stop_ids = store.manifest.tokenizer.stop_ids
    if _has_only_documents(store):
        stop_ids = [token_id for token_id in stop_ids if token_id == model_eos_id]
    contents[STOP_IDS] = orjson.dumps(stop_ids)

    eos_id = model_eos_id
    new_eos = None
    if stop_ids and stop_ids[0] != model_eos_id and stop_ids[0] in tokens:
        eos_id = stop_ids[0]
        new_eos = tokens[eos_id]
        contents[TOKENIZER_CONFIG] = as_json_file(config | {"eos_token": new_eos})
        set_in_templates(contents, {"eos_token": model_eos or ""})  # so that they write what they wrote before

    variables = template_variables(store, store.tokenizer_files())
    facts = TokenizerFacts(
        templates=tuple(template_names(contents)),
        has_other_template=bool(store.manifest.recipe.get("chat_template") or variables.defaults),
        unsettled_variables=tuple(variables.unsettled),
        added_tokens=len(store.manifest.tokenizer.added_ids),
        eos_id=eos_id,
        new_eos=new_eos,
        has_more_stops=bool(set(stop_ids) - {eos_id, model_eos_id}),
        has_processor=bool(config.get("processor_class")),
    )
    return contents, facts


def _has_only_documents(store: Store) -> bool:
    formats = store.manifest.statistics.get("total", {}).get("formats")
    return bool(formats) and set(formats) <= _DOCUMENT_FORMATS
