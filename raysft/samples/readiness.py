"""What is checked, and said, about a tokenizer and template before any data goes through them."""

from raysft.samples.builder import SampleBuilder


def stop_ids(builder: SampleBuilder) -> list[int]:
    """The tokens that end a turn, and EOS."""
    tokenizer = builder.tokenizer
    found = []
    if builder.model.templates:
        stops = [stop for masker in builder.maskers.values() for stop in masker.template.stop_markers()]
        found = [tokenizer.token_id(stop) for stop in stops]
    elif builder.recipe.chat_template == "steerlm" and not builder.model.mistral_file:
        found = [tokenizer.token_id("<extra_id_1>")]
    return [token for token in dict.fromkeys([*found, tokenizer.eos_id]) if token is not None]


def warnings(builder: SampleBuilder) -> list[str]:
    """Raises for a template that cannot be used at all."""
    said, markers = list(builder.model.notices), []
    if builder.model.templates:
        template = builder.maskers["default"].template
        markers = template.marker.findall(template.render(template.sample_chat("u1")))
        if not template.ending.stop:
            said.append("The chat template ends a turn with no token, so the model will not learn when to stop.")
    elif builder.recipe.chat_template == "steerlm" and not builder.model.mistral_file:
        markers = [f"<extra_id_{number}>" for number in range(3)]
    if foreign := [marker for marker in dict.fromkeys(markers) if builder.tokenizer.token_id(marker) is None]:
        said.append(
            f"The template's markers {' '.join(foreign[:8])} are not tokens of {builder.model.name}, and are spelled "
            "out in pieces. To make them tokens, list them in `add_tokens`, or give --add-token for each."
        )
    return said
