"""Make a `Message` of one turn. A turn that also holds tool results gives several messages.

The turn is first read into a flat list of parts, wherever its provider keeps them, and the parts are then joined.
The role `function_call` is an assistant's turn that holds only a call.
"""

from raysft.errors import Reject
from raysft.formats.chat.calls.tagged import split_calls, split_reasoning
from raysft.formats.chat.calls.tools import ARGUMENT_KEYS, calls_of
from raysft.formats.chat.images import take_images
from raysft.formats.chat.parts import (
    ContentPart,
    add_tools,
    check_no_media,
    parse_content,
    result_text,
    take_result,
    text_of,
)
from raysft.formats.chat.weights import take_train_detail, take_weight
from raysft.formats.context import Context
from raysft.formats.values import Row, as_items, take_first, take_text, wrong_type
from raysft.reading.spellings import IMAGE_KEYS, SYSTEM_KEYS
from raysft.types import Message, PartWeights

_CONTENT_KEYS = ("content", "text", "value", "parts", "refusal")
_CALL_KEYS = ("name", *ARGUMENT_KEYS, "function", "type", "id", "call_id", "tool_call_id", "tool_use_id")
_RESULT_ID_KEYS = ("tool_call_id", "call_id", "tool_use_id", "id")


def messages_of(turn: Row, role: str, context: Context) -> list[Message]:
    """Return the messages of a turn, and hand the keys that are left of it to the ledger.

    `turn` is a respelled copy without its role. The caller sets the messages' parents.
    """
    check_no_media(turn, context)
    weight = take_weight(turn, context)
    has_content = not turn.keys().isdisjoint(_CONTENT_KEYS) or (role == "system" and "tools" in turn)
    if "tools" in turn:
        add_tools("tools", turn.pop("tools"), context)
    if role == "system" and not any(map(turn.get, _CONTENT_KEYS)) and any(map(turn.get, SYSTEM_KEYS)):
        _, turn["content"] = take_first(turn, *SYSTEM_KEYS)
    parts = _take_parts(turn, role, context)
    if not parts and not has_content:
        raise Reject("missing_field", "its `content` is missing or null. Fill it in, or map its name in `field_names`.")

    if role == "function_call":
        role = "assistant"
    messages = _split_at_results(parts, role, weight)
    main_message = next((message for message in messages if message.role == role), messages[0])
    _take_name_and_id(main_message, turn, role)
    if role != "assistant" and main_message.reasoning:  # no template writes it, so it is reported as unread
        turn["reasoning"] = main_message.reasoning
    main_message.unread = context.ledger.unread("message", turn)
    return messages


def _take_name_and_id(message: Message, turn: Row, role: str) -> None:
    """Add the turn's `name` and `tool_call_id` to the message, unless a result within the turn gave its own."""
    extra = {}
    name = take_text(turn, "name")
    if name:
        extra["name"] = name
    id_keys = _RESULT_ID_KEYS if role == "tool" else ("tool_call_id",)
    call_id = take_text(turn, *id_keys)
    if call_id:
        extra["tool_call_id"] = call_id
    if message.extra:
        extra |= message.extra
    message.extra = extra or None


def _take_parts(turn: Row, role: str, context: Context) -> list[ContentPart]:
    """Return all that a turn holds, in the order in which it happened."""
    parts = []
    if not IMAGE_KEYS.isdisjoint(turn):
        parts += [ContentPart("text", mark) for mark in take_images(turn, context)]

    key, reasoning = take_first(turn, "reasoning_content", "reasoning", "thinking")
    if isinstance(reasoning, list | dict):
        parts.append(ContentPart("reasoning", text_of(key, reasoning, context, separator="\n\n")))
    elif key:
        parts.append(ContentPart("reasoning", take_text({key: reasoning}, key)))

    calls = []
    for key in ("tool_calls", "function_call"):
        if turn.get(key):
            calls.append(ContentPart("calls", calls_of(key, turn.pop(key), context)))
    if role == "function_call" and not calls and _has_call_in_own_keys(turn):
        call = {key: turn.pop(key) for key in _CALL_KEYS if key in turn}
        calls.append(ContentPart("calls", calls_of("function_call", call, context)))
        role = "assistant"  # what is left of its content is text

    content = _take_content(turn, role, context)
    # Gemma's turn holds the calls, their results, and then the answer to those.
    results = _take_gemma_results(turn, context) if "tool_responses" in turn else []
    return [*parts, *calls, *results, *content]


def _has_call_in_own_keys(turn: Row) -> bool:
    """Return whether a `function_call` turn has the call in keys such as `name`, and not in its content."""
    content = next(filter(None, map(turn.get, _CONTENT_KEYS)), "")
    if not isinstance(content, str) or content.lstrip().startswith(("{", "[")):
        return False
    if isinstance(turn.get("function"), dict):
        return True
    has_arguments = not turn.keys().isdisjoint(ARGUMENT_KEYS)
    return "name" in turn and (has_arguments or not content)


def _take_gemma_results(turn: Row, context: Context) -> list[ContentPart]:
    results = []
    for response in as_items("tool_responses", turn.pop("tool_responses")):
        if not isinstance(response, dict):
            raise wrong_type("tool_responses", response, "a list of objects with `name` and `response`")
        fields = context.respelled_inner(response)
        results.append(ContentPart("result", take_result(fields, context)))
        context.ledger.unread("part", fields)
    return results


def _take_content(turn: Row, role: str, context: Context) -> list[ContentPart]:
    key, content = take_first(turn, *_CONTENT_KEYS)
    if role == "function_call" and (key or "content" in turn or "value" in turn):
        return _parts_of_call_content(content, context)
    if not key:
        return []
    if role == "tool" and key != "parts" and not _holds_result_parts(content):
        return [ContentPart("text", result_text(content, context))]

    if isinstance(content, list | dict):
        parts = parse_content(content, context)
    else:
        parts = [ContentPart("text", take_text({key: content}, key))]
    text = "".join(part.value for part in parts if part.kind == "text")
    pieces = take_train_detail(turn, text, context)
    if pieces is None:
        return parts
    other_parts = [part for part in parts if part.kind != "text"]
    return other_parts + [ContentPart("text", piece.text, piece.weight) for piece in pieces]


def _holds_result_parts(content: object) -> bool:
    if not isinstance(content, list) or not content:
        return False
    return isinstance(content[0], dict) and content[0].get("type") in ("tool_result", "tool-result")


def _parts_of_call_content(content: object, context: Context) -> list[ContentPart]:
    """Return the parts of ShareGPT's `function_call` turn, whose content is JSON, or text with tags."""
    parts = []
    if isinstance(content, str):
        text = content
        thought = split_reasoning(text)
        if thought:
            parts.append(ContentPart("reasoning", thought.reasoning))
            text = thought.answer
        tagged = split_calls(text)
        if tagged:
            parts.append(ContentPart("text", tagged.text))
            content = tagged.calls
        else:
            content = text
    calls = calls_of("function_call", content, context)
    if not calls:
        raise Reject("invalid_tool_call", "a `function_call` turn holds no call.")
    return [*parts, ContentPart("calls", calls)]


def _split_at_results(parts: list[ContentPart], role: str, weight: float | None) -> list[Message]:
    """Return the messages that these parts make. Each result is a message of its own.

    A result ends the assistant's message before it. In a turn of any other role, the results come first.
    """
    messages: list[Message] = []
    pending: list[ContentPart] = []
    for part in parts:
        if part.kind != "result":
            pending.append(part)
            continue
        if pending and role == "assistant":
            messages.append(_join_parts(pending, role, weight))
            pending = []
        messages.append(part.value)
    if pending or not messages:
        messages.append(_join_parts(pending, role, weight))
    return messages


def _join_parts(parts: list[ContentPart], role: str, weight: float | None) -> Message:
    texts = []
    reasonings = []
    calls = []
    for part in parts:
        if part.kind == "text":
            texts.append(part.value)
        elif part.kind == "reasoning":
            reasonings.append(part.value)
        else:
            calls += part.value
    if calls and role != "assistant":
        raise Reject(
            "invalid_tool_call", f"only the assistant calls tools, and this is a {role} message. Mend its `role`."
        )
    message = Message(role, "".join(texts), -1, weight, reasoning="".join(reasonings) or None, tool_calls=calls or None)
    if any(part.weight is not None for part in parts):
        weigh_parts(message, parts)
    return message


def weigh_parts(message: Message, parts: list[ContentPart]) -> None:
    """Give a message the weights of the parts that it is made of. A part without a weight has the message's."""
    default = 1.0 if message.weight is None else message.weight
    all_weights = set()
    reasoning_weights = set()
    call_weights = set()
    text_pieces = []
    for part in parts:
        if not part.value:
            continue
        weight = default if part.weight is None else part.weight
        all_weights.add(weight)
        if part.kind == "reasoning":
            reasoning_weights.add(weight)
        elif part.kind == "calls":
            call_weights.add(weight)
        elif part.kind == "text":
            text_pieces.append((len(part.value), weight))

    if not all_weights:
        return
    if len(all_weights) == 1:
        message.weight = all_weights.pop()
        return
    if len(reasoning_weights) > 1 or len(call_weights) > 1:
        raise Reject(
            "invalid_mask", "its calls, or the parts of its reasoning, differ in weight. Give them one weight."
        )
    # Without reasoning or calls, what the template writes around the text has the weight of the nearest piece.
    text_weights = [weight for _, weight in text_pieces]
    before = reasoning_weights.pop() if reasoning_weights else text_weights[0]
    after = call_weights.pop() if call_weights else text_weights[-1]
    message.weight = 1.0
    message.parts = PartWeights(before, text_pieces, after)
