"""This runs every stock template over a set of chats, and judges the masks without raysft's own mask code.

The judge renders with transformers and reads decoded bytes. `python -m tests.samples.conformance` prints the result.
"""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from raysft.errors import RaysftError
from raysft.tokenizing.model_files import ModelFiles
from tests.samples.building import TOOLS, UNSHOWN, Bench, calls, plain, result, say
from tests.support import stock_template

VARIABLES = {"bos_token": "<BOS>", "eos_token": "<EOS>"}
STOPS = (
    *("<EOS>", "</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>", "<|call|>", "<|eot|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<|END_OF_TURN_TOKEN|>", "<end_of_utterance>", "</assistant>"),
    *("<｜end▁of▁sentence｜>", "<｜tool▁call▁end｜>", "<|user|>", "<|observation|>", "<|content_model_end_sampling|>"),
)
SWITCHES = ("enable_thinking", "thinking")
"""The stock templates' names for whether the model thinks."""
U = "user"
A = "assistant"
CHATS = {
    "plain": [say(U, "Name a river."), say(A, "The Danube.")],
    "multi-turn": [
        *(say(U, "Name a river."), say(A, "The Danube."), say(U, "And a lake?"), say(A, "Baikal is one.")),
        *(say(U, "Now a sea."), say(A, "Try the Baltic.")),
    ],
    "system": [
        *(say("system", "Be brief, please."), say(U, "Name a river."), say(A, "The Danube.")),
        *(say(U, "And a lake?"), say(A, "Baikal is one.")),
    ],
    "tool": [
        *(say(U, "Is it cold up north?"), calls("Oslo"), result("Oslo", "minus three"), say(A, "It is freezing.")),
        *(say(U, "And down south?"), calls("Rome"), result("Rome", "plus twenty"), say(A, "It is mild.")),
    ],
    "parallel-tool": [
        *(say(U, "Which is colder?"), calls("Oslo", "Rome"), result("Oslo", "minus three")),
        *(result("Rome", "plus twenty"), say(A, "The first of them.")),
    ],
    "reasoning": [
        *(say(U, "Name a river."), say(A, "The Danube.", reasoning_content="One in Europe will do.")),
        *(say(U, "And a lake?"), say(A, "Baikal is one.", reasoning_content="The deepest, then.")),
    ],
    "multi-byte": [say(U, "说出一条河 🌊"), say(A, "长江，très long 👍"), say(U, "Ещё одну"), say(A, "Волга ✓")],
    "whitespace-edged": [
        *(say(U, "\n Name a river. \n"), say(A, "\n\n The Danube. \n")),
        *(say(U, "And a lake?\t"), say(A, " Baikal is one.\n\n")),
    ],
}


def names():
    return sorted(file.stem for file in Path(stock_template("any")).parent.glob("*.jinja"))


def long_chat(tools):
    """Return a chat that is long enough for trials. Some turns have reasoning, and with `tools` some call tools."""
    messages = [say("system", "Be brief, please.")] if tools else []
    for number in range(6 if tools else 18):
        messages.append(say(U, f"Question {number}?"))
        if tools:
            cities_by_turn = [[f"C{number}a"], [f"C{number}b", f"C{number}c"], [f"C{number}d"]]
            for cities in cities_by_turn[: number % 4]:
                messages += [calls(*cities), *(result(city, f"Cold {city[::-1]}.") for city in cities)]
        answer = say(A, f"Answer {number}.")
        if number % 3 == 1:
            answer["reasoning_content"] = f"Thought {number}."
        messages.append(answer)
    if not tools:
        return {"messages": messages}
    messages.append(say(U, "And the rest?"))
    for number in range(4):
        messages += [calls(f"D{number}"), result(f"D{number}", f"Warm {number}.")]
    messages.append(say(A, "That is all."))
    return {"messages": messages, "tools": TOOLS}


def byte_tokenizer(source=""):
    """Return a tokenizer.json with a token for each byte and for each stop in `source`, so targets decode exactly."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(VARIABLES.values()))
    tokenizer.add_tokens([AddedToken(stop, normalized=False) for stop in STOPS if stop in source])
    return tokenizer.to_str().encode()


@dataclass
class Verdict:
    refused: str = ""
    """Why the whole template is refused."""
    remarks: dict = field(default_factory=dict)
    """For each chat, the reasons and notes that raysft gave."""


def _texts(message):
    cities = [call["function"]["arguments"]["city"] for call in message.get("tool_calls", ())]
    return [text.strip() for text in (message["content"], message.get("reasoning_content", ""), *cities) if text]


@cache
def supplied_when_off(source):
    """Return the white space after `</think>` if the generation prompt ends so when thinking is off, or None."""
    for switch in SWITCHES:
        options = {"chat_template": source, "add_generation_prompt": True, switch: False, **VARIABLES}
        with suppress(Exception):
            prompt = render_jinja_template([[say(U, "Hello.")]], **options)[0][0]
            if prompt.rstrip().endswith("</think>"):
                return prompt.rpartition("</think>")[2]
    return None


def served(source, prompt, whole):
    """Return what the model is shown before the last turn of `whole`: the prompt, and any empty think block."""
    space = supplied_when_off(source)
    thought, closing, answer = whole.removeprefix(prompt).partition("</think>")
    if space is None or not whole.startswith(prompt) or not closing or thought.strip() not in ("", "<think>"):
        return prompt
    while not answer.startswith(space):
        space = space[:-1]
    return prompt + thought + closing + space


def opens_with_empty_thought(target):
    return "".join(target.split()).startswith(("</think>", "<think></think>", "<|channel>thought<channel|>"))


class _Judge:
    """This checks raysft's outcome for one row against what transformers renders for it."""

    def __init__(self, bench, source, row):
        self.bench = bench
        self.source = source
        self.row = row
        self.messages = row["messages"]
        self.turns = [position for position, message in enumerate(self.messages) if message["role"] == A]
        self.has_marks = "endgeneration" in source
        self.views = bench.builder.renderer.templates["default"].dialect.views(bench.parse(row).messages)
        self.render = cache(self._render)

    def _render(self, count, prompt=False):
        options = {"tools": self.row.get("tools"), "chat_template": self.source, "add_generation_prompt": prompt}
        return render_jinja_template([self.views[:count]], **options, **VARIABLES)[0][0]

    def refuses(self, count, prompt=False):
        try:
            self.render(count, prompt=prompt)
        except Exception:
            return True
        return False

    def writes_turn(self, turn):
        return all(text in self.render(turn + 1) for text in _texts(self.messages[turn]))

    def check(self, outcome):
        reason = outcome.refusal.reason if outcome.refusal else None
        if reason == "template_error":
            assert any(self.refuses(turn, prompt=True) or self.refuses(turn + 1) for turn in self.turns)
        elif "calls_in_turn" in outcome.notes and self.messages == CHATS["parallel-tool"]:
            self.check_split_calls(outcome)
        elif reason == "tool_call_dropped":  # The first turn's call is dropped, and so all turns are lost.
            assert not self.writes_turn(self.turns[0]), "dropped without cause"
        else:
            assert outcome.refusal is None, outcome.refusal
            self.check_samples(outcome)

    def check_split_calls(self, outcome):
        if not self.refuses(4, prompt=True):
            assert not all(city in self.render(4, prompt=True) for city in ("Oslo", "Rome")), "split without cause"
        question, _, first_result, second_result, answer = self.messages
        successive = [question, calls("Oslo"), first_result, calls("Rome"), second_result, answer]
        _Judge(self.bench, self.source, self.row | {"messages": successive}).check(outcome)

    def check_samples(self, outcome):
        if "tools_dropped" in outcome.notes:
            description = self.row["tools"][0]["function"]["description"]
            assert description not in self.render(self.turns[0], prompt=True), "a harm without cause"
        unchecked = self.bench.turns(outcome)
        for turn in self.turns:
            if any(detail.startswith(f"message {turn + 1}:") for _, detail in outcome.dropped):
                self.check_dropped(turn)
                continue
            context, target = unchecked.pop(0)
            while self.has_marks and unchecked and not target.endswith(STOPS):  # Marks may leave a gap in a turn.
                _, rest_of_target = unchecked.pop(0)
                target += rest_of_target
            self.check_context(turn, context, target, outcome.notes)
            self.check_target(turn, target, outcome.notes)
        assert not unchecked

    def check_dropped(self, turn):
        if self.refuses(turn + 1):
            return
        earlier_texts = [text for message in self.messages[:turn] for text in _texts(message)]
        writes_history = all(text in self.render(turn, prompt=True) for text in earlier_texts)
        assert not (self.writes_turn(turn) and writes_history), "dropped without cause"

    def check_context(self, turn, context, target, notes):
        prompt = self.render(turn, prompt=True)
        has_switch = supplied_when_off(self.source) is not None
        if has_switch and not self.has_marks and not self.render(turn + 1).startswith(prompt):
            before, opening, after = prompt.rpartition("<think>")
            if opening and not after.strip():  # Thinking is on, and the turn has it off.
                prompt = before
        if "prompt_not_prefix" not in notes and not self.has_marks:
            assert context == served(self.source, prompt, context + target)
            return
        # Only the history is certain.
        latest_text = _texts(self.messages[turn - 1])[0]
        if latest_text in prompt:
            assert context.startswith(prompt[: prompt.rfind(latest_text) + len(latest_text)])

    def check_target(self, turn, target, notes):
        message = self.messages[turn]
        if supplied_when_off(self.source) is not None:
            assert not opens_with_empty_thought(target), target
        may_lack_reasoning = "reasoning_dropped" in notes or "outside_marks" in notes
        for text in _texts(message):
            assert text in target or (may_lack_reasoning and text == message.get("reasoning_content"))
        other_texts = {text for other in self.messages for text in _texts(other)} - set(_texts(message))
        assert not any(text in target for text in other_texts), target
        assert target.endswith(STOPS), target
        assert (
            target.removesuffix("<|user|>").removesuffix("<|observation|>") in self.render(turn + 1) or self.has_marks
        )


def bench_of(source, **keys):
    model = ModelFiles("own", {"tokenizer.json": byte_tokenizer(source)}, {"default": source}, VARIABLES)
    return Bench("own", model, **{"max_length": 100_000, "allow": UNSHOWN, **keys})


def check_long(name, source=None):
    """Check long chats, whole and in windows, against the definition. Return how many turns the windows trained."""
    source = source or Path(stock_template(name)).read_text()
    trained = 0
    bench = bench_of(source)
    for tools in (False, True):
        row = long_chat(tools)
        whole = bench(row)
        assert plain(whole) == plain(bench(row, slow=True)), (name, tools)
        if not whole.samples:
            continue
        if "calls_in_turn" not in whole.notes:
            _Judge(bench, source, row).check(whole)
        lengths = [end for sample in whole.samples for _, end, _ in sample.targets]
        has_many_turns = len(lengths) > 8
        limit = 100_000
        if has_many_turns:
            limit = lengths[0] + max(400, (max(lengths) - lengths[0]) // 2)
            limit = min(limit, max(lengths) - 1)
        narrow = bench_of(source, max_length=limit)
        cut = narrow(row)
        assert plain(cut) == plain(narrow(row, slow=True)), (name, tools)
        if has_many_turns and not cut.refusal:
            assert "windowed" in cut.notes
            assert all(sample.length <= limit for sample in cut.samples)
            if not tools:
                assert [target for _, target in narrow.turns(cut)] == [target for _, target in bench.turns(whole)]
            trained += len(narrow.turns(cut))
    return trained


def check(name, source=None):
    source = source or Path(stock_template(name)).read_text()
    bench = bench_of(source)
    verdict = Verdict()
    for kind, messages in CHATS.items():
        row = {"messages": messages}
        if "tool" in kind:
            row["tools"] = TOOLS
        row = json.loads(json.dumps(row))
        try:
            outcome = bench(row)
        except RaysftError as error:
            return Verdict(refused=str(error))
        assert plain(outcome) == plain(bench(row, slow=True)), kind
        try:
            _Judge(bench, source, row).check(outcome)
        except AssertionError as error:
            raise AssertionError(f"{name}, {kind}: {error}; {bench.turns(outcome)}") from error
        reasons = [outcome.refusal.reason] if outcome.refusal else []
        verdict.remarks[kind] = {*reasons, *(reason for reason, _ in outcome.dropped), *outcome.notes}
    return verdict


def _print_report():
    verdicts = {name: check(name) for name in names()}
    of_models = {name: verdict for name, verdict in verdicts.items() if not name.endswith("_training")}
    print(sum(map(check_long, names())), "turns of long chats are trained in windows, as by the definition")
    print(f"{len(verdicts)} templates, {len(of_models)} of them models' own")
    print("refused:", {name: verdict.refused for name, verdict in verdicts.items() if verdict.refused})
    cases_by_remark = defaultdict(list)
    for name, verdict in of_models.items():
        for kind, remarks in verdict.remarks.items():
            for remark in remarks:
                cases_by_remark[remark].append((name, kind))
    for remark, cases in sorted(cases_by_remark.items()):
        templates = dict.fromkeys(name for name, _ in cases)
        print(f"{remark} ({len(templates)}):", ", ".join(templates))
        print("   in:", sorted({kind for _, kind in cases}))


if __name__ == "__main__":
    _print_report()
