"""Mistral models through mistral-common, which renders and tokenizes in one step. The definition applies to its ids."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from raysft.errors import RaysftError, Reject
from raysft.samples.definition import unverified
from raysft.samples.dialect import with_call_ids
from raysft.samples.drafts import Branch, Draft, Outcome
from raysft.samples.specials import Specials
from raysft.types import Ids, Message, Sample


def load_mistral(name: str, data: bytes) -> Any:
    from mistral_common.protocol.instruct.validator import ValidationMode
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / name).write_bytes(data)
        try:
            return MistralTokenizer.from_file(Path(folder) / name, ValidationMode.agnostic)
        except Exception as error:
            raise RaysftError(f"mistral-common cannot load {name} ({error}). Download the model again.") from None


class MistralTokenizer:
    """Stands in for both `Tokenizer` and `Masker`. mistral-common always encodes special-token text as characters."""

    adds_bos, eos_text, fallbacks = True, "</s>", 0

    def __init__(self, name: str, data: bytes, train_all: bool) -> None:
        self._chat, self._train_all = load_mistral(name, data), train_all
        self._plain = self._chat.instruct_tokenizer.tokenizer
        self.bos_id, self.eos_id, self.vocab_size = self._plain.bos_id, self._plain.eos_id, self._plain.n_words
        self.pad_id = self._plain.pad_id if self._plain.pad_id >= 0 else self.eos_id
        self.specials = Specials(self._plain.id_to_piece(token) for token in self._plain.special_ids)
        self.notices: list[str] = []

    def encode(self, drafts: Sequence[Draft]) -> list[Sample]:
        return [self._text(draft) if draft.ids is None else Sample(draft.ids, draft.targets) for draft in drafts]

    def _text(self, draft: Draft) -> Sample:
        """There are no offsets, so a target starts at the first token that the text before it does not have."""
        ids = self._ids(draft.text)
        targets = []
        for start, end, weight in draft.targets:
            first, last = (_shared(ids, self._ids(draft.text[:at])) for at in (start, end))
            spills = last < len(self._ids(draft.text[:end]))
            targets.append((first, min(len(ids), last + spills), weight))
        return Sample(ids, targets)

    def _ids(self, text: str) -> Ids:
        return np.array(self._plain.encode(text, bos=False, eos=False), np.int32)

    def _render(self, messages: list[Message], tools: list | None) -> Ids:
        from mistral_common.protocol.instruct.request import ChatCompletionRequest

        try:
            request = ChatCompletionRequest.from_openai(messages=list(map(_view, messages)), tools=tools)
            return np.array(self._chat.encode_chat_completion(request).tokens, np.int32)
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
            if len(ids) <= len(context) or _shared(context, ids) < len(context):
                raise unverified(f"mistral-common joins message {branch.numbers[at] + 1} to the one before it")
            if messages[at].reasoning:
                outcome.notes.append("reasoning_dropped")
            draft = Draft("", [(len(context), len(ids), weight)], [at], ids=ids)
            if drafts and _shared(before, context) == len(before):
                earlier = drafts.pop()
                draft.targets, draft.turns = earlier.targets + draft.targets, earlier.turns + draft.turns
            drafts.append(draft)
            before = ids
        return drafts

    def _everything(self, messages: list[Message], branch: Branch) -> list[Draft]:
        ids = self._render(messages, branch.tools)
        first = next(at for at, weight in enumerate(branch.weights) if weight)
        before = self._render(messages[:first], branch.tools) if first else ids[:0]
        if len(set(branch.weights[first:])) > 1 or _shared(before, ids) < len(before):
            raise unverified("with --train-on all, mistral-common does not show where each message begins")
        return [Draft("", [(len(before), len(ids), branch.weights[first])], [len(messages) - 1], ids=ids)]


def _shared(one: Ids, other: Ids) -> int:
    length = min(len(one), len(other))
    differs = np.flatnonzero(one[:length] != other[:length])
    return int(differs[0]) if len(differs) else length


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
