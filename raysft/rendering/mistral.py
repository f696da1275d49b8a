"""Mistral models through mistral-common, which renders and tokenizes in one step. The definition applies to its ids."""

import json
from typing import Any

import numpy as np

from raysft.errors import Reject, UsageError
from raysft.recipe.schema import Recipe
from raysft.rendering.branch import Branch
from raysft.rendering.jinja.dialect import with_call_ids
from raysft.rendering.outcome import Outcome
from raysft.rendering.renderer import Renderer, unverified
from raysft.tokenizing.mistral import MistralTokenizer, shared_tokens
from raysft.tokenizing.model_files import ModelFiles
from raysft.tokenizing.tokenizer import Draft
from raysft.types import Ids, Message


class MistralRenderer(Renderer):
    tokenizer: MistralTokenizer

    def __init__(self, model: ModelFiles, recipe: Recipe, fast: bool) -> None:
        if recipe.special_tokens == "allow":
            raise UsageError("mistral-common encodes special-token text as characters. Use `special_tokens: text`.")
        name = model.tokenizer_file
        self.tokenizer, self._train_all = MistralTokenizer(name, model.files[name]), recipe.train_on == "all"

    def stop_ids(self) -> list[int | None]:
        return [self.tokenizer.eos_id]

    def _render(self, messages: list[Message], tools: list | None) -> Ids:
        from mistral_common.protocol.instruct.request import ChatCompletionRequest

        try:
            request = ChatCompletionRequest.from_openai(messages=list(map(_view, messages)), tools=tools)
            return np.array(self.tokenizer.chat.encode_chat_completion(request).tokens, np.int32)
        except Exception as error:
            raise Reject("template_error", f"mistral-common refuses it: {' '.join(str(error).split())[:500]}") from None

    def drafts(self, branch: Branch, outcome: Outcome) -> list[Draft]:
        messages = with_call_ids(branch.messages)
        if self._train_all:
            return self._everything(messages, branch)
        drafts: list[Draft] = []
        before = np.zeros(0, np.int32)
        for at, weight in enumerate(branch.weights):
            if not weight:
                continue
            context, ids = self._render(messages[:at], branch.tools), self._render(messages[: at + 1], branch.tools)
            if len(ids) <= len(context) or shared_tokens(context, ids) < len(context):
                raise unverified(f"mistral-common joins message {branch.numbers[at] + 1} to the one before it")
            if messages[at].reasoning:
                outcome.notes.append("reasoning_dropped")
            draft = Draft("", [(len(context), len(ids), weight)], [at], ids=ids)
            if drafts and shared_tokens(before, context) == len(before):
                earlier = drafts.pop()
                draft.targets, draft.turns = earlier.targets + draft.targets, earlier.turns + draft.turns
            drafts.append(draft)
            before = ids
        return drafts

    def _everything(self, messages: list[Message], branch: Branch) -> list[Draft]:
        ids = self._render(messages, branch.tools)
        first = next(at for at, weight in enumerate(branch.weights) if weight)
        before = self._render(messages[:first], branch.tools) if first else ids[:0]
        if len(set(branch.weights[first:])) > 1 or shared_tokens(before, ids) < len(before):
            raise unverified("with --train-on all, mistral-common does not show where each message begins")
        return [Draft("", [(len(before), len(ids), branch.weights[first])], [len(messages) - 1], ids=ids)]


def _view(message: Message) -> dict[str, Any]:
    view: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.role == "tool":
        view |= message.extra or {}
    if message.tool_calls:
        view["content"] = message.content or None
        view["tool_calls"] = [
            {**call, "function": {**call["function"], "arguments": json.dumps(call["function"]["arguments"])}}
            for call in message.tool_calls
        ]
    return view
