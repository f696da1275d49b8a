"""Seeded chats and trees with all that a template may react to: calls, reasoning, weights, tags and white space."""

import random

from raysft.types import Chat, Message
from tests.samples.building import TOOLS

_WORDS = [
    "river",
    "Lake",
    "12.5",
    "été",
    "中文",
    "😀",
    "it's",
    '"quoted"',
    "a\nb",
    "x  y",
    "{z}",
    "\\n",
    "<b>",
    "- item",
]
_AWKWARD = [
    *("", " ", "\n", "\n\n", "<think>", "</think>", "<think>\nwhy\n</think>\n\n", "<tool_response>"),
    *("</tool_response>", "<tool_call>", "<|im_end|>", "<EOS>", "/no_think", "assistant", "user", "e\u0301"),
]


class Dice(random.Random):
    """`awkward` is the share of texts that have something odd at an edge."""

    awkward = 0.0

    def text(self):
        words = " ".join(self.choices(_WORDS, k=self.choice((1, 2, 3, 5, 8)) if self.random() < 0.98 else 300))
        text = f"{self.choice('AbZ')}{self.randrange(1000)} {words}"
        if self.random() < self.awkward:
            odd = self.choice(_AWKWARD)
            return self.choice((odd + text, text + odd, odd + text + odd, f"{text}{odd}end", odd))
        return text

    def turn(self, thinks, **keys):
        weight = self.choice((None,) * 10 + (0.0, 0.5))
        return Message("assistant", parent=-1, weight=weight, reasoning=self.text() if thinks() else None, **keys)

    def exchange(self, tools, thinks):
        user_turns = 2 if self.random() < self.awkward / 2 else 1
        messages = [Message("user", self.text(), -1) for _ in range(user_turns)]
        for _ in range(self.choice((0, 1, 1, 2, 6)) if tools else 0):
            ids = [f"call{self.randrange(10**5):05}" for _ in range(self.choice((1, 1, 1, 2)))]
            functions = [{"name": "get_weather", "arguments": {"city": self.text()}} for _ in ids]
            calls = [
                {"id": id, "type": "function", "function": function}
                for id, function in zip(ids, functions, strict=True)
            ]
            text = self.text()
            content = text if self.random() < 0.3 else ""
            messages.append(self.turn(thinks, content=content, tool_calls=calls))
            named = {"name": "get_weather"} if self.random() < 0.5 else {}
            messages += [Message("tool", self.text(), -1, extra={**named, "tool_call_id": id}) for id in ids]
        if self.random() < self.awkward / 2:
            messages.append(Message("system", self.text(), -1))
        return [*messages, self.turn(thinks, content=self.text())]


def random_chat(seed, turns):
    """Return a chat with about so many assistant turns on its first branch. One in three has further branches."""
    dice = Dice(seed)
    dice.awkward = dice.choice((0, 0, 0.05, 0.3))
    tools = dice.random() < 0.6
    thinking = dice.choice((0, 0.3, 1))
    system = Message("system", dice.text(), -1)
    messages = [system] if dice.random() < 0.4 else []

    def grow(parent, count, skip=0):
        while count > 0:
            for message in dice.exchange(tools, lambda: dice.random() < thinking)[skip:]:
                message.parent = parent
                parent = len(messages)
                messages.append(message)
                if message.role == "assistant":
                    count -= 1
            skip = 0

    grow(len(messages) - 1, turns)
    if dice.random() < 1 / 3:
        asks = [index for index, message in enumerate(messages) if message.role == "user"]
        for ask in sorted(dice.choices(asks, k=2), reverse=True):  # the deepest first keeps the tree depth first
            grow(ask, dice.randint(1, turns), skip=1)
    variables = {"enable_thinking": dice.random() < 0.5} if dice.random() < 0.2 else None
    return Chat(messages, TOOLS if tools else None, variables=variables)
