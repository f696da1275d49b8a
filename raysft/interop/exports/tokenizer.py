"""Make the tokenizer folder of an export, and say how it differs from the model's own tokenizer.

Trainers learn where a turn ends only from a tokenizer's EOS, so the exported tokenizer has the end-of-turn token there.
"""

import json
from dataclasses import dataclass

import orjson

from raysft.modeling.weights.make_model import STOP_IDS
from raysft.store.reader import Store
from raysft.store.served_tokenizer import (
    DOCUMENT_FORMATS,
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
    as_json_file,
    has_only_formats,
    served_tokenizer,
    set_in_templates,
    template_names,
)
from raysft.tokenizing.finding import may_have_processor

TOKENIZER = "tokenizer"
TEMPLATE = "chat_template.jinja"


@dataclass(frozen=True)
class TokenizerFacts:
    """These decide which settings give the exported tokenizer to a trainer."""

    mistral_file: str | None = None
    """The folder's only file, if that is mistral-common's. transformers does not read it."""
    templates: tuple[str, ...] = ()
    """The names of the Jinja files."""
    has_other_template: bool = False
    """The recipe chose the template, or set its variables."""
    per_request_variables: tuple[str, ...] = ()
    """The template's variables that have no one value to serve as the default."""
    added_tokens: int = 0
    """How many of the recipe's `add_tokens` the model's vocabulary lacked."""
    marks_known_tokens: bool = False
    """Some of `add_tokens` were in the vocabulary. They are now cut out of a text first, which can change its ids."""
    eos_id: int | None = None
    new_eos: str | None = None
    """The end-of-turn token, if it has taken the place of the model's EOS."""
    has_more_stops: bool = False
    """Some turns end with yet another token, as a turn of tool calls may."""
    has_processor: bool = False
    """The model has a processor, which has its own copy of the template, or its files are not at hand to tell."""

    @property
    def is_changed(self) -> bool:
        """Whether it may differ from the tokenizer and template that the model came with."""
        return bool(self.has_other_template or self.added_tokens or self.marks_known_tokens or self.new_eos)

    @property
    def affects_other_files(self) -> bool:
        """Whether a change must also reach the model's processor or its generation config."""
        return self.has_processor or self.has_more_stops


def exported_tokenizer(store: Store) -> tuple[dict[str, bytes], TokenizerFacts]:
    """Return the files of an export's tokenizer folder by name, and the facts about them."""
    contents, variables = served_tokenizer(store)
    if TOKENIZER_JSON not in contents:
        return contents, TokenizerFacts(mistral_file=next(iter(contents)))

    config = json.loads(contents[TOKENIZER_CONFIG])
    tokens = {token["id"]: token["content"] for token in orjson.loads(contents[TOKENIZER_JSON])["added_tokens"]}
    model_eos = config.get("eos_token")
    model_eos_id = next((token_id for token_id, token in tokens.items() if token == model_eos), None)

    stop_ids = store.manifest.tokenizer.stop_ids
    if has_only_formats(store.manifest.statistics.get("total", {}), DOCUMENT_FORMATS):
        stop_ids = [token_id for token_id in stop_ids if token_id == model_eos_id]
    contents[STOP_IDS] = orjson.dumps(stop_ids)

    eos_id = model_eos_id
    new_eos = None
    if stop_ids and stop_ids[0] != model_eos_id and stop_ids[0] in tokens:
        eos_id = stop_ids[0]
        new_eos = tokens[eos_id]
        contents[TOKENIZER_CONFIG] = as_json_file(config | {"eos_token": new_eos})
        set_in_templates(contents, {"eos_token": model_eos or ""})  # so that they write what they wrote before

    recipe = store.manifest.recipe
    added_ids = store.manifest.tokenizer.added_ids
    new_tokens = {tokens.get(token_id) for token_id in added_ids}
    facts = TokenizerFacts(
        templates=tuple(template_names(contents)),
        has_other_template=bool(recipe.get("chat_template") or variables.defaults),
        per_request_variables=tuple(variables.per_request),
        added_tokens=len(added_ids),
        marks_known_tokens=not new_tokens.issuperset(recipe.get("add_tokens", ())),
        eos_id=eos_id,
        new_eos=new_eos,
        has_more_stops=bool(set(stop_ids) - {eos_id, model_eos_id}),
        has_processor=bool(config.get("processor_class")) or may_have_processor(store.model, store.model_revision),
    )
    return contents, facts
