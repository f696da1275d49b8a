"""This renderer writes NeMo's SteerLM template, in which a turn has a speaker, a text and maybe a label.

The record's `type` variable says where the label goes. Under `VALUE_TO_TEXT` it comes before the text, and the text is
trained. Under `TEXT_TO_VALUE` it comes after the text, and the label is trained. Under `none` it is left out.
"""

from raysft.errors import Skip
from raysft.recipe.schema import Recipe
from raysft.recipe.steerlm import SPEAKERS
from raysft.rendering.branch import Branch
from raysft.rendering.outcome import Outcome
from raysft.rendering.renderer import ReadKeys, Renderer, marker_warnings
from raysft.tokenizing.huggingface import HuggingFaceTokenizer
from raysft.tokenizing.model_files import ModelFiles
from raysft.tokenizing.tokenizer import Draft, merge_targets
from raysft.types import Message, Target

_SYSTEM = "<extra_id_0>"
_TURN = "<extra_id_1>"
_LABEL = "<extra_id_2>"

_WeightedText = tuple[str, float]


class SteerLMRenderer(Renderer):
    whole_branches = True

    def __init__(self, model: ModelFiles, recipe: Recipe, fast: bool) -> None:
        self.tokenizer = HuggingFaceTokenizer(model, recipe.content_tokens, fast)
        self._model_name = model.name
        self._trains_everything = recipe.train_on == "all"

    def drafts(self, branch: Branch, outcome: Outcome) -> list[Draft]:
        parts = self._weighted_texts(branch, outcome)
        targets: list[Target] = []
        start = 0
        for text, weight in parts:
            if text and weight:
                targets.append((start, start + len(text), weight))
            start += len(text)
        if not targets:
            return []
        return [Draft("".join([text for text, _ in parts]), merge_targets(targets), escaped=branch.escaped, bos=True)]

    def _weighted_texts(self, branch: Branch, outcome: Outcome) -> list[_WeightedText]:
        """Return the rendering of the branch in parts, each with the weight at which it is trained."""
        label_type = (branch.variables or {}).get("type", "none")
        system_prompt = ""
        first_turn = 0
        if branch.messages[0].role == "system":
            system_prompt = branch.messages[0].content
            first_turn = 1
        system_weight = branch.weights[0] if self._trains_everything else 0.0
        parts = [(f"{_SYSTEM}System\n{system_prompt}\n", system_weight)]

        # A turn has no end marker. The marker that opens the next turn stops the model, so it has this turn's weight.
        stop_weight = 0.0
        for position in range(first_turn, len(branch.messages)):
            message = branch.messages[position]
            context, trainable = _write_turn(message, label_type)
            context_weight = branch.weights[position] if self._trains_everything else 0.0
            is_prompt = position == first_turn and label_type != "TEXT_TO_VALUE"
            weight = context_weight
            if trainable and not is_prompt:
                weight = branch.weights[position]
            parts += [(_TURN, stop_weight or context_weight), (context, context_weight), (trainable, weight)]
            stop_weight = weight
            if weight and message.reasoning:
                outcome.notes.append("reasoning_dropped")
        if stop_weight:
            parts.append((_TURN, stop_weight))
        return parts

    def read_keys(self) -> ReadKeys:
        return ReadKeys(variables=frozenset(["type"]))

    def stop_ids(self) -> list[int | None]:
        return [self.tokenizer.token_id(_TURN)]

    def warnings(self) -> list[str]:
        return marker_warnings([_SYSTEM, _TURN, _LABEL], self.tokenizer, self._model_name)


def _write_turn(message: Message, label_type: str) -> tuple[str, str]:
    """Return what follows a turn's marker: first the part that is context, and then the part that can be trained."""
    if message.tool_calls or message.role not in SPEAKERS:
        raise Skip("unsupported_turn", "the steerlm template has no tool calls, and no roles but user and assistant.")
    extra = message.extra or {}
    speaker = extra.get("speaker", SPEAKERS[message.role])
    label = extra.get("label")
    if label_type == "TEXT_TO_VALUE":
        if label is None:
            return f"{speaker}\n{message.content}\n", ""
        return f"{speaker}\n{message.content}\n{_LABEL}", f"{label}\n"
    if label is None or label_type == "none":
        return f"{speaker}\n", f"{message.content}\n"
    return f"{speaker}\n{_LABEL}{label}\n", f"{message.content}\n"
