"""Read a chat that some template has rendered already back into messages, so that it is not rendered twice.

A marker is a template's special text, such as `<|im_start|>`. A header opens a turn and names its speaker, and a closer
ends it. The `text` format, rendered prompts and the sides of a pair are read back here.
"""

import re
from dataclasses import replace

from raysft.formats.chat.tree import link_chain
from raysft.types import Chat, Message

_LEADING_BOS = re.compile(r"^\s*(?:<[^<>\s]{1,30}>\s*)?")
_MARKER = re.compile(
    r"<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\|start\|>|<\|(?:user|system|assistant)\|>|<｜User｜>|\[INST\]"
    r"|<extra_id_0>System\n|<extra_id_1>\w+\n|<extra_id_2>\w+:"
)
_OPENS_WITH_MARKER = re.compile(rf"\s*(?P<bos><[^<>\s]{{1,30}}>\s*)??(?:{_MARKER.pattern})")
_REST_OF_HEADER = re.compile(r"(?:[a-z]+(?:<\||\s*\n)|[ ]*\n)")
"""In a header, the marker is followed by the speaker's name and a line break, or by the line break alone."""
_LATER_MARKER = re.compile(r"<\|[a-z_]+\|>|<(?:start|end)_of_turn>|<｜Assistant｜>|\[/INST\]|<<SYS>>|<extra_id_1>")
_OPENS_WITH_PLAIN_HEADER = re.compile(r"(?:[^#]{0,400}\n)?### ?(?:Instruction|Human|User):|\s*(?:Human|USER|<human>):")
_CLOSER = re.compile(
    r"(?:\s*(?:<\|(?:im_end|eot_id|eom_id|end|endoftext|end_of_text)\|>|<end_of_turn>|<eos>|</?s>|<extra_id_1>"
    r"|<｜end▁of▁sentence｜>))*\s*$"
)
_LONGEST_CLOSER = 80
_RESULT_WITHIN_A_TURN = "<start_function_response>"
"""FunctionGemma writes a tool's result inside the model's turn. Read back, it would be trained as the answer."""

_HEADERS = [
    re.compile(r"<\|im_start\|> ?(\w+)(?:\s|<\|im_sep\|>|$)"),
    re.compile(r"<\|start_header_id\|>(\w+)<\|end_header_id\|>"),
    re.compile(r"<start_of_turn>(\w+)(?:\s|$)"),
    re.compile(r"<\|(system|user|assistant)\|>"),
    re.compile(r"<｜(User|Assistant)｜>"),
    re.compile(r"(\[INST\]|\[/INST\]|<<SYS>>|<</SYS>>)"),
    re.compile(r"### ?(System|Instruction|Input|Response|Human|User|Assistant):"),
    re.compile(r"(?:^|\n)(Human|Assistant):"),
    re.compile(r"(?:^|(?<=[\s>]))(USER|ASSISTANT):"),
    re.compile(r"<(human|bot)>:"),
    re.compile(r"<extra_id_[01]>(\w+)(?:\n|$)"),
]
"""Each family of templates has one pattern, whose group is the speaker."""
_ROLES = {
    **dict.fromkeys(["system", "developer", "<<sys>>"], "system"),
    **dict.fromkeys(["user", "human", "instruction", "input", "[inst]", "<</sys>>"], "user"),
    **dict.fromkeys(["assistant", "model", "response", "bot", "[/inst]"], "assistant"),
    **dict.fromkeys(["tool", "ipython"], "tool"),
}


def opens_with_marker(text: str) -> bool:
    """Return whether a text opens with a template's marker, as a rendered chat does.

    A question about a marker does not count: it has no BOS before it, no whole header and no second marker.
    """
    if text[:1].isalpha():
        return False
    opening = _OPENS_WITH_MARKER.match(text)
    if opening is None:
        return False
    if opening["bos"]:
        return True
    return bool(_REST_OF_HEADER.match(text, opening.end()) or _LATER_MARKER.search(text, opening.end()))


def looks_rendered(text: str) -> bool:
    """Return whether a text opens as a chat does. One that only quotes a chat further on is plain text."""
    return opens_with_marker(text) or _OPENS_WITH_PLAIN_HEADER.match(text) is not None


def read_back(text: str) -> list[Message] | None:
    """Return the messages of a rendered chat, without its empty turns. Return None if any of it cannot be explained."""
    header = _earliest_header(text)
    if header is None:
        return None
    # The split gives the text before the first header, and then each speaker and that speaker's text in turn.
    preamble, *pieces = header.split(text)
    speakers = ["system", *(speaker.lower() for speaker in pieces[::2])]
    bodies = [_LEADING_BOS.sub("", preamble), *pieces[1::2]]

    messages: list[Message] = []
    for speaker, body in zip(speakers, bodies, strict=True):
        content = _without_closer(body).strip()
        if speaker not in _ROLES or _MARKER.search(content) or _RESULT_WITHIN_A_TURN in content:
            return None
        if not content:
            continue
        if speaker == "input" and messages:  # Alpaca's second part of a request
            messages[-1].content += f"\n\n{content}"
        else:
            messages.append(Message(_ROLES[speaker], content, -1))
    if not any(message.role == "user" for message in messages):
        return None
    link_chain(messages)
    return messages


def _earliest_header(text: str) -> re.Pattern[str] | None:
    """Return the pattern of the family whose header comes first in the text."""
    matches = list(filter(None, [header.search(text) for header in _HEADERS]))
    if not matches:
        return None
    return min(matches, key=lambda match: match.start()).re


def _without_closer(text: str) -> str:
    closer = _CLOSER.search(text, max(0, len(text) - _LONGEST_CLOSER))
    return text[: closer.start()] if closer else text


def with_prompt_read_back(chat: Chat) -> Chat:
    """Return the chat with its rendered prompt replaced by the turns within it, if they can be read.

    The answers among those turns become context.
    """
    has_system = chat.messages[0].role == "system"
    prompt_index = 1 if has_system else 0
    turns = read_back(chat.messages[prompt_index].content)
    if not turns or turns[-1].role == "assistant" or (has_system and turns[0].role == "system"):
        return chat
    for turn in turns:
        if turn.role == "assistant":
            turn.weight = 0.0
    messages = [*chat.messages[:prompt_index], *turns]
    link_chain(messages, start=prompt_index, parent=prompt_index - 1)

    # The later messages may be a tree, so their links are shifted and not made anew.
    shift = len(turns) - 1
    for message in chat.messages[prompt_index + 1 :]:
        content = message.content
        if not message.parts:  # the weights of parts count on the text's length
            content = _without_closer(content)
        messages.append(replace(message, parent=message.parent + shift, content=content))
    return replace(chat, messages=messages)
