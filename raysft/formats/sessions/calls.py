"""Make a thread of one call of a model in a trace: its input is context, and its output is trained.

The readers of spans and of Langfuse's observations each fill in a `ModelCall`, and hand it to `call_thread`.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from raysft.accounting.table import harm
from raysft.errors import Skip
from raysft.formats.chat.endings import endings_within, ends_in_a_call, is_finished_reason
from raysft.formats.context import Context
from raysft.formats.sessions.call_messages import read_messages
from raysft.formats.sessions.events import LogEvent
from raysft.formats.sessions.threads import Thread
from raysft.formats.sessions.turns import Gap, make_turn
from raysft.formats.values import Row
from raysft.reading.decode import to_json
from raysft.reading.spellings import ROLES, squeezed

_PLACEHOLDERS = (b'"__REDACTED__"', b'"<truncated due to size exceeding limit>"', b"@@@langfuseMedia:")
"""OpenInference and Langfuse log these in place of a text or a file."""
_ROLE_LABEL = re.compile("^(system|developer|user|assistant|tool): ", re.MULTILINE)
_TOOL_CALL_IN_JSON = re.compile(rb'"[\w-]*(calls?|tool_?use)"(?!:(null|\[\]|\{\}))', re.IGNORECASE)


@dataclass
class ModelCall:
    output: Any
    """A list of messages, a text or a provider's response."""
    messages: list[Any] = field(default_factory=list)
    tools: Any = None
    system: Any = None
    """A system prompt that is logged apart from the messages."""
    finish_reasons: list[Any] = field(default_factory=list)
    """Those that are logged apart from the output."""
    gaps: list[Gap] = field(default_factory=list)


def call_thread(event: LogEvent, call: ModelCall, context: Context) -> Thread:
    """Return the thread of a call. Raise Reject for a call that is not trained."""
    if not call.messages:
        raise harm("context_not_logged", "a call has no messages as its input")
    gaps = list(call.gaps)
    output = _read_output(call, gaps, context)
    messages = read_messages(_with_system_prompt(call.messages, call.system), gaps, context)
    gaps += _missing_history_gaps(messages)
    output_key = "completion"
    if isinstance(output, dict):
        output_key = "response"
        gaps += provider_state_gaps(output)
    if gaps:
        if "context_not_logged" not in context.allowed:
            raise harm("context_not_logged", f"{gaps[0].cause}, so the call is left out", gaps[0].remedy)
        context.ledger.problems.add("context_not_logged")
    return Thread(event.file, event.line, {"prompt": messages, output_key: output, "tools": call.tools})


def messages_in_prompt(prompt: str, gaps: list[Gap]) -> list[Row]:
    """Return the messages of an input that is logged as one text.

    OpenLIT writes a whole chat in this way, with a label for each role and without tool calls.
    """
    before_labels, *labels_and_texts = _ROLE_LABEL.split(prompt)
    if before_labels or not labels_and_texts:
        return [make_turn("user", prompt)]
    roles = labels_and_texts[::2]
    texts = labels_and_texts[1::2]
    if roles not in (["user"], ["system", "user"], ["developer", "user"]):
        gaps.append(Gap("the call's history is logged as one text, which has no place for tool calls"))
    return [make_turn(role, text.removesuffix("\n")) for role, text in zip(roles, texts, strict=True)]


def provider_state_gaps(body: Row) -> list[Gap]:
    """Return a gap if a request to OpenAI's Responses API, or its response, points at context that OpenAI kept."""
    if body.get("previous_response_id"):
        return [Gap("the call goes on from a response that the provider kept")]
    conversation = body.get("conversation")
    if isinstance(conversation, dict):
        conversation = conversation.get("id")
    if isinstance(conversation, str) and conversation.startswith("conv_"):
        return [Gap("the call goes on from a conversation that the provider kept")]
    prompt = body.get("prompt")
    if isinstance(prompt, dict) and str(prompt.get("id")).startswith("pmpt_") and not body.get("instructions"):
        return [Gap("the call has a prompt that the provider kept")]
    return []


def _read_output(call: ModelCall, gaps: list[Gap], context: Context) -> Any:
    """Return the output to train. Raise Skip if it is not the model's whole answer."""
    output = call.output
    finish_reasons = list(call.finish_reasons)
    if isinstance(output, list):
        for message in output:
            if isinstance(message, dict):
                finish_reasons += endings_within(message)
        output = read_messages(list(map(_with_default_role, output)), gaps, context)

    unfinished = [reason for reason in finish_reasons if not is_finished_reason(reason)]
    if unfinished and not context.ledger.ignores("finish_reason"):
        raise Skip(
            "cut_off",
            f"a call's output did not finish ({unfinished[0]!s:.60}), and would teach the model to stop there. "
            "`ignore_keys: [finish_reason]` trains it as it is.",
        )
    output_json = to_json(output)
    if _has_placeholder(output_json):
        raise Skip("no_reply", "the log has a placeholder for a call's output. Log the output itself.")
    if any(map(ends_in_a_call, finish_reasons)) and not _TOOL_CALL_IN_JSON.search(output_json):
        raise Skip("no_reply", "the model called a tool, and the log does not have that as a call. Log its calls too.")
    return output


def _with_default_role(message: Any) -> Any:
    if isinstance(message, dict) and "type" not in message:
        return {"role": "assistant"} | message
    return message


def _with_system_prompt(messages: list[Any], system: Any) -> list[Any]:
    """Return the messages with the system prompt first, unless they have all of its text already."""
    if not system:
        return messages
    parts = system if isinstance(system, list) else [system]
    system_messages_json = to_json([message for message in messages if _role_of(message) == "system"])
    for part in parts:
        text = part
        if isinstance(part, dict):
            text = part.get("content") or part.get("text")
        if not isinstance(text, str) or to_json(text)[1:-1] not in system_messages_json:
            return [make_turn("system", system), *messages]
    return messages


def _missing_history_gaps(messages: list[Any]) -> list[Gap]:
    if _has_placeholder(to_json(messages)):
        return [Gap("the log has a placeholder for a part of the call's input")]
    roles = list(map(_role_of, messages))
    if "tool" in roles:
        before_result = roles[: roles.index("tool")]
        if "user" not in before_result or "assistant" not in before_result:
            return [Gap("the call's input has a tool's result, and lacks the request or the call before it")]
    return []


def _has_placeholder(json: bytes) -> bool:
    return any(placeholder in json for placeholder in _PLACEHOLDERS)


def _role_of(message: Any) -> str | None:
    if not isinstance(message, dict):
        return None
    kind = str(message.get("type"))
    if "role" not in message and kind.endswith("_call"):
        return "assistant"
    if "role" not in message and kind.endswith("_call_output"):
        return "tool"
    role = ROLES.get(squeezed(str(message.get("role") or kind)[:40]))
    if role == "function_call":
        return "assistant"
    return role
