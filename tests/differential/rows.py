"""Rows that are drawn at random, in the formats that people use most. Each text that is not empty has its own tag."""

import json
import random
import re
from itertools import count

from tests.samples.building import TOOLS, say

TAG = re.compile(r"t\d+x")
_WORDS = [
    "river",
    "12.5",
    "été",
    "中文",
    "😀",
    "👩‍👩‍👧",
    "it's",
    '"so"',
    "a\nb",
    "a\n\nb",
    "<b> & c",
    "{z}",
    "\\n",
    "[1]",
]
_EDGES = [
    *(" ", "\n", "\n\n", "\t ", "\u00a0", "<|im_end|>", "<EOS>", "<|im_", "end|>", "<think>", "</think>"),
    *("<tool_response>", "/no_think", "assistant\n", "e\u0301", "\U000f0001", "\U0010fffe", "😀"),
]
_SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt", "tool": "observation"}


class Rows(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self._tags = count()
        self.odd = self.choice((0, 0.05, 0.3))
        """The share of texts that are empty, or have something at an edge that a template or a seam may react to."""

    def tag(self):
        return f"t{next(self._tags)}x"

    def text(self):
        words = self.choices(_WORDS, k=self.choice((0, 1, 2, 5, 8)) if self.random() < 0.98 else 200)
        text = " ".join([self.tag(), *words])
        if self.random() >= self.odd:
            return text
        edge = self.choice(_EDGES)
        return self.choice((edge + text, text + edge, edge + text + edge, f"{text}{edge}end", text + " ", "", " "))

    def answer(self, thinks):
        if self.random() >= thinks:
            return say("assistant", self.text())
        if self.random() < 0.5:
            return say("assistant", self.text(), reasoning_content=self.text())
        if self.random() < 0.2:
            return say("assistant", self.choice(("<think>\n\n</think>\n\n", "<think></think>")) + self.text())
        return say("assistant", f"<think>\n{self.text()}\n</think>\n\n{self.text()}")

    def call_and_results(self):
        ids = [f"call{self.randrange(10**5):05}" for _ in range(self.choice((1, 1, 1, 2)))]
        calls = []
        for call_id in ids:
            arguments = json.dumps({"city": self.text()} if self.random() < 0.9 else {})
            calls.append(
                {"id": call_id, "type": "function", "function": {"name": "get_weather", "arguments": arguments}}
            )
        content = self.text() if self.random() < 0.3 else ""
        results = [say("tool", self.text(), tool_call_id=call_id) for call_id in ids]
        return [say("assistant", content, tool_calls=calls), *results]

    def messages(self, exchanges, thinks=0.0, calls=(0,)):
        messages = [say("system", self.text())] if self.random() < 0.3 else []
        for _ in range(exchanges):
            if messages and self.random() < self.odd / 5:
                messages.append(say(self.choice(("system", "user")), self.text()))
            messages.append(say("user", self.text()))
            for _ in range(self.choice(calls)):
                messages += self.call_and_results()
            messages.append(self.answer(thinks))
        return messages

    def exchanges(self):
        return self.choice((1, 1, 1, 2, 2, 3, 3, 4, 7, 16))

    def chat(self):
        if self.random() < 0.35:
            messages = self.messages(self.choice((1, 1, 2, 4)), self.choice((0, 0.5)), (0, 1, 1, 2, 12))
            return {"messages": messages, "tools": TOOLS}
        messages = self.messages(self.exchanges(), self.choice((0, 0, 0.5, 1)))
        if self.random() < 0.1:
            self.choice(messages)["weight"] = self.choice((0.0, 0.5))
        return {"messages": messages}

    def endless_chat(self):
        """Thousands of turns of one word."""
        roles = ["user", "assistant"] * self.choice((1500, 2500))
        return {"messages": [say(role, self.tag()) for role in roles]}

    def sharegpt(self):
        calls = self.choice(((0,), (0,), (0, 1, 2)))
        turns = []
        for message in self.messages(self.exchanges(), calls=calls):
            if message.get("tool_calls"):
                called = [call["function"] for call in message["tool_calls"]]
                turns.append({"from": "function_call", "value": json.dumps(called)})
            else:
                turns.append({"from": _SPEAKERS[message["role"]], "value": message["content"]})
        return {"conversations": turns, "tools": json.dumps(TOOLS if len(calls) > 1 else [])}

    def alpaca(self):
        context = self.text() if self.random() < 0.4 else ""
        return {"instruction": self.text(), "input": context, "output": self.answer(0.2)["content"]}

    def pair_of_chats(self):
        *prompt, chosen = self.messages(self.exchanges(), self.choice((0, 0.5)))
        rejected = chosen if self.random() < 0.05 else self.answer(0.2)
        scores = {"score_chosen": self.randint(3, 9) / 2, "score_rejected": self.randint(0, 4) / 2}
        return {"chosen": [*prompt, chosen], "rejected": [*prompt, rejected], **scores}

    def pair_of_texts(self):
        return {"prompt": self.text(), "chosen": self.text(), "rejected": self.text()}
