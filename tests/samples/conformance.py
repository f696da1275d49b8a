"""Every stock template over a set of chats, judged without raysft's mask code.

The judge renders with transformers and reads decoded bytes. `python -m tests.samples.conformance` prints the result.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from raysft.errors import RaysftError
from raysft.tokenizing.model_files import ModelFiles
from tests.samples.building import TOOLS, Bench, calls, plain, result, say
from tests.support import stock_template

VARIABLES = {"bos_token": "<BOS>", "eos_token": "<EOS>"}
STOPS = (
    *("<EOS>", "</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>", "<|call|>", "<|eot|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<|END_OF_TURN_TOKEN|>", "<end_of_utterance>", "</assistant>"),
    *("<｜end▁of▁sentence｜>", "<｜tool▁call▁end｜>", "<|user|>", "<|observation|>", "<|content_model_end_sampling|>"),
)
U, A = "user", "assistant"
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


def _byte_tokenizer():
    """A token for each byte, so that a target decodes to exactly its text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: at for at, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(VARIABLES.values()))
    return tokenizer.to_str().encode()


@dataclass
class Verdict:
    refused: str = ""
    """Why the whole template is refused."""
    said: dict = field(default_factory=dict)
    """For each chat, the reasons and notes that raysft gave."""


def _texts(message):
    cities = [call["function"]["arguments"]["city"] for call in message.get("tool_calls", ())]
    return [text.strip() for text in (message["content"], message.get("reasoning_content", ""), *cities) if text]


def _judge(bench, source, row, outcome):
    messages, tools = row["messages"], row.get("tools")
    views = bench.builder.renderer.drafters["default"].template.dialect.views(bench.parse(row).messages)

    def render(count, prompt=False):
        options = {"tools": tools, "chat_template": source, "add_generation_prompt": prompt, **VARIABLES}
        return render_jinja_template([views[:count]], **options)[0][0]

    def refuses(count, prompt):
        try:
            render(count, prompt)
        except Exception:
            return True
        return False

    turns = [at for at, message in enumerate(messages) if message["role"] == A]
    if outcome.refusal and outcome.refusal.reason == "template_error":
        assert any(refuses(at, True) or refuses(at + 1, False) for at in turns)
        return
    if "calls_in_turn" in outcome.notes and messages == CHATS["parallel-tool"]:
        assert refuses(4, True) or not all(city in render(4, True) for city in ("Oslo", "Rome")), "split without cause"
        ask, _, first, second, answer = messages
        successive = [ask, calls("Oslo"), first, calls("Rome"), second, answer]
        _judge(bench, source, row | {"messages": successive}, outcome)
        return
    if outcome.refusal and outcome.refusal.reason == "tool_call_dropped":  # the first turn's, and so all are lost
        assert not all(text in render(turns[0] + 1) for text in _texts(messages[turns[0]])), "dropped without cause"
        return
    assert outcome.refusal is None, outcome.refusal
    dropped = [at for at in turns if any(detail.startswith(f"message {at + 1}:") for _, detail in outcome.dropped)]
    for at in dropped:
        whole = all(text in render(at + 1) for text in _texts(messages[at]))
        history = all(text in render(at, prompt=True) for message in messages[:at] for text in _texts(message))
        assert not (whole and history), "dropped without cause"
    marked = "endgeneration" in source
    found = bench.turns(outcome)
    for at in (at for at in turns if at not in dropped):
        context, target = found.pop(0)
        while marked and found and not target.endswith(STOPS):  # marks may leave a gap within a turn
            target += found.pop(0)[1]
        shown, own = render(at, prompt=True), _texts(messages[at])
        if "prompt_not_prefix" not in outcome.notes and not marked:
            assert context == shown
        else:
            latest = _texts(messages[at - 1])[0]
            history = shown[: shown.rfind(latest) + len(latest)] if latest in shown else ""
            assert context.startswith(history)
        excused = {"reasoning_dropped", "outside_marks"} & set(outcome.notes)
        assert all(text in target or (excused and text == messages[at].get("reasoning_content")) for text in own)
        others = {text for other in messages if other is not messages[at] for text in _texts(other)} - set(own)
        assert not any(text in target for text in others), target
        assert target.endswith(STOPS), target
        assert target.removesuffix("<|user|>").removesuffix("<|observation|>") in render(at + 1) or marked
    assert not found


def check(name, tokenizer=_byte_tokenizer()):  # noqa: B008
    source = Path(stock_template(name)).read_text()
    model = ModelFiles(name, {"tokenizer.json": tokenizer}, {"default": source}, VARIABLES)
    bench, verdict = Bench(name, model, max_length=100_000), Verdict()
    for kind, messages in CHATS.items():
        row = json.loads(json.dumps({"messages": messages, **({"tools": TOOLS} if "tool" in kind else {})}))
        try:
            outcome = bench(row)
        except RaysftError as error:
            return Verdict(refused=str(error))
        assert plain(outcome) == plain(bench(row, slow=True)), kind
        try:
            _judge(bench, source, row, outcome)
        except AssertionError as error:
            raise AssertionError(f"{name}, {kind}: {error}; {bench.turns(outcome)}") from error
        reasons = [outcome.refusal.reason] if outcome.refusal else []
        verdict.said[kind] = {*reasons, *(reason for reason, _ in outcome.dropped), *outcome.notes}
    return verdict


if __name__ == "__main__":
    verdicts = {name: check(name) for name in names()}
    own = {name: verdict for name, verdict in verdicts.items() if not name.endswith("_training")}
    print(f"{len(verdicts)} templates, {len(own)} of them models' own")
    print("refused:", {name: verdict.refused for name, verdict in verdicts.items() if verdict.refused})
    for word in sorted({word for verdict in own.values() for said in verdict.said.values() for word in said}):
        cases = {name: [kind for kind, said in verdict.said.items() if word in said] for name, verdict in own.items()}
        print(f"{word} ({sum(map(bool, cases.values()))}):", ", ".join(name for name, kinds in cases.items() if kinds))
        print("   in:", sorted({kind for kinds in cases.values() for kind in kinds}))
