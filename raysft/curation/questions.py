"""What a record asks, so that evaluation and training can be kept from sharing a question.

A request is a user's turn that is more than a greeting. A record's question is its first request, and `HeldOut` picks
the evaluation data by it. Where that request is an instruction (see `instructions.py`), the question also holds the
document in the system prompt.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from raysft.curation.instructions import OPENING
from raysft.curation.texts import record_text
from raysft.formats.columns.chats import ChatColumns
from raysft.images.places import MARK
from raysft.ragged import Flags, flags_of
from raysft.types import Chat, Document, Record

_GREETING = re.compile(
    r"(?:hi|hello|hey|hiya|howdy|yo|greetings|there|again|all|everyone|assistant|open ?assistant|chatgpt|bot|ok|okay"
    r"|good (?:morning|afternoon|evening|day|night)|how are you(?: doing| today)*|how s it going|what s up"
    r"|nice to meet you|have a (?:nice|good|great) day|thanks|thank you|goodbye|bye"
    r"|hola|bonjour|salut|hallo|ciao|olá|привет|здравствуйте|你好|您好|嗨|在吗|谢谢|こんにちは|안녕하세요| )*"
)
_LONGEST_GREETING = 60
_SHORTEST_LATER_QUESTION = 10
"""A later request with fewer characters, such as `Why?`, is no question of its own."""
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}\.?"
_STAMP = re.compile(
    rf"""(?<![0-9A-Za-z])(?:
    [0-9a-f]{{8}}(?:-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}}
    |\d{{4}}[-/]\d\d?[-/]\d\d?(?:T[\d:.]+)?|\d\d?[/.]\d\d?[/.]\d{{4}}
    |\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?:\ ?[AaPp][Mm])?
    |{_MONTH}\ \d\d?(?:st|nd|rd|th)?,?\ \d{{4}}|\d\d?\ {_MONTH}\ \d{{4}}
    |(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day
    )""",
    re.VERBOSE,
)
"""A stamp is a UUID, a date, a time or a weekday, such as an application puts in each system prompt."""
_MOST_STAMPS = 4
"""A text with more stamps is about them, as a calendar or a log is."""

InstructionHashes = frozenset[int]
"""The `question_hash` of each request that is an instruction about a document in the system prompt."""
_NO_INSTRUCTIONS: InstructionHashes = frozenset()


def is_greeting(text: str) -> bool:
    """Return whether a turn holds nothing but a greeting, thanks or a farewell, or nothing at all."""
    if len(text) > _LONGEST_GREETING:
        return False
    without_punctuation = re.sub(r"[\s!.,?'’！，。？~]+", " ", text.casefold())
    return _GREETING.fullmatch(without_punctuation) is not None


def normalise_question(text: str) -> str:
    """Return the text without its case, its spacing and its closing punctuation."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".?!。")


def question_hash(text: str) -> int:
    return xxh3_64_intdigest(normalise_question(text).encode(errors="surrogatepass"))


def question_of(record: Record, instructions: InstructionHashes) -> str:
    """Return the first thing that a user asks. For a chat that asks nothing, return all its text.

    A chat with images asks about its first image, whatever its words are.
    """
    if isinstance(record, Chat):
        if record.images:
            marks = image_marks(record)
            if marks:
                return marks[0]
        request = next(_requests(record), None) or record.prompt or record_text(record)
        return _with_document(request, record, instructions)
    if isinstance(record, Document):
        return record.prompt
    return ",".join(map(str, record.prompt or record.completion))


def later_questions(record: Record, instructions: InstructionHashes) -> list[str]:
    """Return what users ask beside the record's first question, on any branch."""
    if not isinstance(record, Chat):
        return []
    requests = list(_requests(record))
    if not image_marks(record):  # with an image, that is the first question
        requests = requests[1:]
    return [_with_document(text, record, instructions) for text in requests if len(text) >= _SHORTEST_LATER_QUESTION]


def document_of(record: Record, instructions: InstructionHashes) -> str:
    """Return the system prompt of a record that opens with an instruction, and an empty text for any other."""
    if instructions and question_hash(question_of(record, _NO_INSTRUCTIONS)) in instructions:
        return _system_prompt(record)
    return ""


def openings_of(records: Sequence[Record]) -> NDArray:
    """Return a row of `OPENING` for each record."""
    rows = np.zeros(len(records), OPENING)
    for index, record in enumerate(records):
        system = _without_stamps(_system_prompt(record)).encode(errors="surrogatepass")
        if system:
            rows[index] = (question_hash(question_of(record, _NO_INSTRUCTIONS)), xxh3_64_intdigest(system))
    return rows


def image_marks(record: Record) -> list[str]:
    """Return the placeholder of each of a record's images, but for those in a system prompt."""
    if not (isinstance(record, Chat) and record.images):
        return []
    marks = []
    for message in record.messages:
        if message.role != "system":
            marks += MARK.findall(message.content)
    return marks


def _requests(chat: Chat) -> Iterator[str]:
    """Yield each user's turn but the greetings. Consecutive messages of a user are one turn."""
    turn: list[str] = []
    for index, message in enumerate(chat.messages):
        if turn and (message.role != "user" or message.parent != index - 1):
            yield "\n".join(turn)
            turn = []
        if message.role == "user" and not is_greeting(message.content):
            turn.append(message.content)
    if turn:
        yield "\n".join(turn)


def _with_document(request: str, chat: Chat, instructions: InstructionHashes) -> str:
    if instructions and question_hash(request) in instructions:
        return f"{_without_stamps(_system_prompt(chat))}\n{request}"
    return request


def _system_prompt(record: Record) -> str:
    if not isinstance(record, Chat):
        return ""
    return "\n".join(message.content for message in record.messages if message.role == "system")


@lru_cache(maxsize=16)
def _without_stamps(system: str) -> str:
    """Replace each stamp with `0`, so that another date does not make another document."""
    unstamped, stamp_count = _STAMP.subn("0", system, count=_MOST_STAMPS + 1)
    if stamp_count > _MOST_STAMPS:
        return system
    return unstamped


@dataclass(frozen=True)
class HeldOut:
    """Tells whether a record is evaluation data. Records with the same question all are, or none is."""

    fraction: float
    seed: int
    instructions: InstructionHashes

    def __call__(self, record: Record) -> bool:
        if self.fraction in (0, 1):
            return self.fraction == 1
        question = question_of(record, self.instructions)
        draw = xxh3_64_intdigest(question_hash(question).to_bytes(8, "little"), self.seed)
        return draw < self.fraction * 2**64

    def of_chats(self, chats: ChatColumns) -> Flags:
        """Return the same answer for each chat in columns."""
        if self.fraction in (0, 1):
            return np.full(len(chats), self.fraction == 1)
        return flags_of(map(self, chats.chats()))
