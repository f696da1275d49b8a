"""This renderer serves Mistral's models through mistral-common, which renders and tokenizes in one step.

It follows the rule of `jinja.definition`, on token ids in place of text: a turn's context is the encoding of the
messages before it, and its target is what the turn adds.
"""

import json
from typing import Any

import numpy as np

from raysft.errors import Reject, UsageError
from raysft.recipe.schema import Recipe
from raysft.rendering.branch import Branch
from raysft.rendering.call_ids import with_call_ids
from raysft.rendering.outcome import Outcome
from raysft.rendering.renderer import Renderer, unverified
from raysft.tokenizing.mistral import MistralTokenizer, common_prefix_tokens
from raysft.tokenizing.model_files import ModelFiles
from raysft.tokenizing.tokenizer import Draft
from raysft.types import Ids, Message


class MistralRenderer(Renderer):
    tokenizer: MistralTokenizer

    def __init__(self, model: ModelFiles, recipe: Recipe, fast: bool) -> None:
        if recipe.special_tokens == "allow":
            raise UsageError("mistral-common encodes special-token text as characters. Use `special_tokens: text`.")
        self.tokenizer = MistralTokenizer(model.tokenizer_file, model.files[model.tokenizer_file])
        self._trains_everything = recipe.train_on == "all"

    def stop_ids(self) -> list[int | None]:
        return [self.tokenizer.eos_id]

    def drafts(self, branch: Branch, outcome: Outcome) -> list[Draft]:
        messages = with_call_ids(branch.messages)
        if self._trains_everything:
            return [self._draft_everything(messages, branch)]
        return self._draft_turns(messages, branch, outcome)

    def _draft_turns(self, messages: list[Message], branch: Branch, outcome: Outcome) -> list[Draft]:
        """Draft each trained turn. A turn joins the draft before it if its context starts with all of that draft."""
        drafts: list[Draft] = []
        previous_ids = np.zeros(0, np.int32)
        for position, weight in enumerate(branch.weights):
            if not weight:
                continue
            context = self._encode(messages[:position], branch.tools)
            ids = self._encode(messages[: position + 1], branch.tools)
            if len(ids) <= len(context) or not _starts_with(ids, context):
                raise unverified(f"mistral-common joins message {branch.numbers[position] + 1} to the one before it")
            if messages[position].reasoning:
                outcome.notes.append("reasoning_dropped")
            draft = Draft("", targets=[(len(context), len(ids), weight)], turns=[position], ids=ids)
            if drafts and _starts_with(context, previous_ids):
                previous = drafts.pop()
                draft.targets = previous.targets + draft.targets
                draft.turns = previous.turns + draft.turns
            drafts.append(draft)
            previous_ids = ids
        return drafts

    def _draft_everything(self, messages: list[Message], branch: Branch) -> Draft:
        """Draft the branch for `train_on: all`, with one target from its first trained message to its end."""
        ids = self._encode(messages, branch.tools)
        first_trained = next(position for position, weight in enumerate(branch.weights) if weight)
        context = ids[:0]
        if first_trained:
            context = self._encode(messages[:first_trained], branch.tools)
        has_several_weights = len(set(branch.weights[first_trained:])) > 1
        if has_several_weights or not _starts_with(ids, context):
            raise unverified("with --train-on all, mistral-common does not show where each message begins")
        target = (len(context), len(ids), branch.weights[first_trained])
        return Draft("", targets=[target], turns=[len(messages) - 1], ids=ids)

    def _encode(self, messages: list[Message], tools: list | None) -> Ids:
        from mistral_common.protocol.instruct.request import ChatCompletionRequest

        try:
            request = ChatCompletionRequest.from_openai(messages=list(map(_as_openai, messages)), tools=tools)
            return np.array(self.tokenizer.chat.encode_chat_completion(request).tokens, np.int32)
        except Exception as error:
            cause = " ".join(str(error).split())
            raise Reject("template_error", f"mistral-common refuses it: {cause[:500]}") from None


def _starts_with(ids: Ids, prefix: Ids) -> bool:
    return common_prefix_tokens(ids, prefix) == len(prefix)


def _as_openai(message: Message) -> dict[str, Any]:
    """Return the message in the form of OpenAI's API, in which a call's arguments are a JSON string."""
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.role == "tool":
        fields |= message.extra or {}
    if message.tool_calls:
        fields["content"] = message.content or None
        fields["tool_calls"] = [
            {**call, "function": {**call["function"], "arguments": json.dumps(call["function"]["arguments"])}}
            for call in message.tool_calls
        ]
    return fields
