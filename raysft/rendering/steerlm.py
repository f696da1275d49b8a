"""NeMo's SteerLM template, in which a turn has a speaker, a text and maybe a label."""

from itertools import accumulate, pairwise

from raysft.errors import Skip
from raysft.recipe.reading import SPEAKERS
from raysft.recipe.schema import Recipe
from raysft.rendering.branch import Branch
from raysft.rendering.outcome import Outcome
from raysft.rendering.renderer import ReadKeys, Renderer, marker_warnings
from raysft.tokenizing.huggingface import HuggingFaceTokenizer
from raysft.tokenizing.model_files import ModelFiles
from raysft.tokenizing.tokenizer import Draft, joined
from raysft.types import Message

_SYSTEM, _TURN, _LABEL = (f"<extra_id_{number}>" for number in range(3))


class SteerLMRenderer(Renderer):
    whole_branches = True

    def __init__(self, model: ModelFiles, recipe: Recipe, fast: bool) -> None:
        self.tokenizer = HuggingFaceTokenizer(model, recipe.content_tokens, fast)
        self._name, self._train_all = model.name, recipe.train_on == "all"

    def drafts(self, branch: Branch, outcome: Outcome) -> list[Draft]:
        kind, first = (branch.variables or {}).get("type", "none"), int(branch.messages[0].role == "system")
        system = branch.messages[0].content if first else ""
        pieces, stop = [(f"{_SYSTEM}System\n{system}\n", branch.weights[0] * self._train_all)], 0.0
        for at, (message, weight) in enumerate(zip(branch.messages[first:], branch.weights[first:], strict=True)):
            before, trained = _turn(message, kind)
            around = weight * self._train_all
            weight = weight if trained and (at or kind == "TEXT_TO_VALUE") else around
            pieces += [(_TURN, stop or around), (before, around), (trained, weight)]
            stop = weight
            if weight and message.reasoning:
                outcome.notes.append("reasoning_dropped")
        texts, weights = zip(*pieces, (_TURN if stop else "", stop), strict=True)
        places = zip(pairwise(accumulate(map(len, texts), initial=0)), weights, strict=True)
        targets = joined((start, end, weight) for (start, end), weight in places if weight and end > start)
        return [Draft("".join(texts), targets, escaped=branch.escaped, bos=True)] if targets else []

    def read_keys(self) -> ReadKeys:
        return ReadKeys(frozenset(["type"]))

    def stop_ids(self) -> list[int | None]:
        return [self.tokenizer.token_id(_TURN)]

    def warnings(self) -> list[str]:
        return marker_warnings([_SYSTEM, _TURN, _LABEL], self.tokenizer, self._name)


def _turn(message: Message, kind: str) -> tuple[str, str]:
    """What follows a turn's marker: the part that is context, and then the part that can be trained."""
    if message.tool_calls or message.role not in SPEAKERS:
        raise Skip("unsupported_turn", "the steerlm template has no tool calls, and no roles but user and assistant.")
    extra = message.extra or {}
    speaker, label = extra.get("speaker", SPEAKERS[message.role]), extra.get("label")
    if kind == "TEXT_TO_VALUE":
        said = f"{speaker}\n{message.content}\n"
        return (said, "") if label is None else (said + _LABEL, f"{label}\n")
    rating = "" if label is None or kind == "none" else f"{_LABEL}{label}\n"
    return f"{speaker}\n{rating}", f"{message.content}\n"
