"""What flows between the stages: records, samples and packs.

These are made by the million, so they have slots and are not frozen, which would triple the cost of making one.
Treat them as immutable.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raysft.errors import Reject

IGNORE = -100
"""The label of a token that is not trained."""
_NO_TOKEN = b"\xff" * 4

Ids = NDArray[np.int32]
Slice = tuple[Ids, int, int]
"""An array, and where a part of it starts and ends."""
Side = Literal["train", "eval"]
ObjectiveName = Literal["sft", "preference", "binary"]
Target = tuple[int, int, float]
"""Start, end and loss weight of a trained stretch."""


Values = dict[str, NDArray[Any]]
"""Named arrays with a row for each trained token, such as a teacher's log-probabilities or an advantage."""


@dataclass(frozen=True, slots=True)
class Image:
    name: str
    """The checksum of its file's bytes, and the file's extension."""
    width: int
    height: int
    """As the model's processor gets it: turned upright, and within `images.max_pixels`."""
    data: bytes | None = field(default=None, compare=False, repr=False)
    """Its file, until that is in a store."""


class ImageSpan(NamedTuple):
    """The tokens of a sample that stand for an image. They are never cut, and never trained."""

    start: int
    end: int
    image: Image
    patches: int
    """What the vision tower has to compute for it."""


class Omission(NamedTuple):
    """Why a turn or a record is left out."""

    reason: str
    """A name from `accounting/table.py`."""
    detail: str
    """The cause and the remedy, for the user."""


class PartWeights(NamedTuple):
    """The weights within a message that is trained in part. The message's own weight scales them."""

    before: float
    """Of what the template writes before the text, such as reasoning."""
    text: list[tuple[int, float]]
    """The length and the weight of each piece of the text. They run up to the end of the content."""
    after: float
    """Of the calls and the end-of-turn token."""


@dataclass(slots=True)
class Message:
    role: str
    """`system`, `user`, `assistant` or `tool`. Any other role is context, and is left to the template."""
    content: str
    parent: int
    """The index in `Chat.messages` of the message that this one answers, or -1."""
    weight: float | None = None
    """The loss weight that the data gives, if it gives one."""
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    """Each is `{"id": optional, "type": "function", "function": {"name": str, "arguments": an object}}`.

    Arguments that are no JSON object are a string, and their turn is context.
    """
    extra: dict[str, Any] | None = None
    """Keys that go to the template as they are: `name`, `tool_call_id`."""
    parts: PartWeights | None = None
    structured: bool = False
    """It is a tool's result that the data gives as an object. The content is that object's JSON."""
    unread: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    """Its keys that no format reads. The template gets those that it reads."""
    harm: str | None = field(default=None, compare=False, repr=False)
    """The harm for which parsing made it context. Its tokens count as lost."""


class Answer(NamedTuple):
    """A scored chain of messages in a chat. Under `preference`, those that follow one message are a group."""

    start: int
    """The index of its first message. It is negative, and so holds when a system prompt is put in front."""
    length: int
    score: float
    """Higher is better."""

    def indices(self, chat: "Chat") -> range:
        start = len(chat.messages) + self.start
        return range(start, start + self.length)


@dataclass(slots=True)
class Chat:
    """A tree of messages with one root, laid out depth first. It goes through the chat template."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    """Each is `{"type": "function", "function": schema}`."""
    only_last: bool | None = None
    """Train the last assistant turn of each branch alone. None leaves it to `train_on`."""
    variables: dict[str, Any] | None = None
    """Template variables of this record, such as `enable_thinking`."""
    fields: dict[str, float] | None = None
    """Numbers that travel with each sample into the batch."""
    left_out: list[Omission] | None = None
    """Reason and detail of each turn that the format dropped."""
    prompt: str | None = None
    """The text that picks its side, where that is not all before the first answer."""
    unread: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    """The record's keys that no format reads. The template gets those that it reads, as variables."""
    answers: list[Answer] | None = None
    """Where the objective is not `sft`. All other messages are then context."""
    rendered: str | None = field(default=None, compare=False, repr=False)
    """The text that the messages were read back from."""
    images: dict[str, Any] | None = None
    """By the mark that stands for it in the texts: where each image is, and once that is read, the `Image`."""
    builtin_tools: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """The names of the tools that its provider brings, such as web search. Most have no schema in `tools`."""


def trained_turns(chat: Chat, trains_last: bool) -> list[int]:
    """The indices of the assistant's turns that are to be trained. `trains_last` is what the recipe says."""
    messages = chat.messages
    only_last = trains_last if chat.only_last is None else chat.only_last
    stretches: Iterable[Sequence[int]] = [range(len(messages))]
    if chat.answers:
        stretches = [answer.indices(chat) for answer in chat.answers]
    elif only_last:
        stretches = leaf_paths(messages)
    turns: list[int] = []
    for stretch in stretches:
        of_stretch = [index for index in stretch if messages[index].role == "assistant"]
        turns += of_stretch[-1:] if only_last else of_stretch
    return [index for index in dict.fromkeys(turns) if messages[index].weight != 0]


def leaf_paths(nodes: Sequence[Any]) -> Iterator[list[int]]:
    """The indices along every path from the root to a leaf. The nodes lie depth first, and each has a `parent`."""
    path: list[int] = []
    for at, node in enumerate(nodes):
        if path and path[-1] != node.parent:
            yield path.copy()
            while path and path[-1] != node.parent:
                path.pop()
        path.append(at)
    yield path


@dataclass(slots=True)
class Span:
    """A stretch of text that is rendered already."""

    text: str
    weight: float = 0.0
    markup: bool = False
    """Special-token text in it is meant as such."""
    alone: bool = False
    """Tokenizing starts afresh here: no token joins it to the span before."""
    eos: bool = False
    """The tokenizer's EOS follows, with this span's weight. A closing EOS text is taken as that token."""


@dataclass(slots=True)
class Passage:
    """The text of one sample, before it is cut to length."""

    spans: list[Span]
    bos: Literal["never", "tokenizer", "always"] = "tokenizer"
    """Whether BOS opens it: never, where the tokenizer adds one by itself, or always. There is one at most."""
    cut: Literal["segment", "left"] | None = None
    """How it is cut when too long: into segments, or from the left, keeping BOS and targets. None asks the recipe."""


@dataclass(slots=True)
class Document:
    """Passages that use no chat template."""

    passages: list[Passage]
    prompt: str
    """What stands before the first trained text, or the whole text where all is trained. It picks the side."""
    fields: dict[str, float] | None = None
    left_out: list[Omission] | None = None
    score: float | None = None
    """Of its trained text, under `binary`."""
    is_rendered: bool = False
    """It is a chat in some template, and was not read back."""


@dataclass(slots=True)
class Tokens:
    """A prompt and its completion, tokenized already."""

    prompt: list[int]
    completion: list[int]
    fields: dict[str, float] | None = None
    left_out: list[Omission] | None = None
    weights: list[float] | None = None
    """The loss weight of each token of the completion, where they are not all 1."""
    score: float | None = None
    """Of its completion, under `binary`."""


Record = Chat | Document | Tokens


class Entry(NamedTuple):
    """One record of a file, parsed or refused."""

    source: str
    """The file's name, as the user would type it."""
    line: int
    record: Record | Reject


class AnswerPart(NamedTuple):
    """What a sample is of its group. An answer takes several samples where the template rewrites its earlier turns."""

    answer: int
    """The answer's number in the group."""
    closes: bool = True
    """It holds the answer's last turn."""
    mismatch: Ids | None = None
    """Under `binary`, an answer to another context, which KTO scores in place of this one."""


@dataclass(slots=True)
class Sample:
    """A token sequence, and the stretches of it that are trained. The first token is never one."""

    ids: Ids
    targets: list[Target]
    source: str = ""
    line: int = 0
    fields: dict[str, float] | None = None
    group: int | None = None
    """The samples of one record that have the same number here are a group, which packing never parts."""
    score: float | None = None
    """Its standing in its group. Higher is better."""
    part: AnswerPart | None = None
    images: Sequence[ImageSpan] = ()
    values: Values | None = None
    """They are no weights, so a tree never adds them up."""
    place: int | None = None
    """Its index in the list that `raysft.pack` was given."""

    @property
    def length(self) -> int:
        return len(self.ids)

    @property
    def slices(self) -> list[Slice]:
        return [(self.ids, 0, len(self.ids))]

    def between(self, start: int, end: int) -> Ids:
        return self.ids[start:end]

    def key(self) -> bytes:
        """Equal for equal input, which equal ids are not. Samples with a common beginning sort next to each other."""
        if not self.images:
            return self.ids.tobytes()
        parts, done = list[bytes](), 0
        for span in self.images:
            parts += (self.between(done, span.start).tobytes(), _NO_TOKEN, span.image.name.encode())
            done = span.start
        return b"".join([*parts, self.between(done, self.length).tobytes()])

    def derived(self, ids: Ids, targets: list[Target]) -> "Sample":
        """A sample of other tokens and targets, with all else that this one carries.

        It keeps the images that lie within its length, and no values, since those belong to the old targets.
        """
        sample = Sample(ids, targets, *carried(self))
        sample.images, sample.values = [span for span in self.images if span.end <= len(ids)] or (), None
        return sample

    @property
    def trained_tokens(self) -> int:
        return sum(end - start for start, end, _ in self.targets)

    def weights(self) -> NDArray[np.float32]:
        weights = np.zeros(len(self.ids), np.float32)
        for start, end, weight in self.targets:
            weights[start:end] = weight
        return weights

    def labels(self) -> NDArray[np.int64]:
        """Unshifted, as transformers takes them."""
        return np.where(self.weights() > 0, self.ids, IGNORE).astype(np.int64)


carried = attrgetter(*(one.name for one in fields(Sample)[2:]))
"""All that a sample has beside its tokens and targets, in order. `Member` has the same fields."""


@dataclass(slots=True)
class Member:
    """Where a sample lies in its pack: it is the path from a root to the end of run `run`."""

    run: int
    targets: list[Target]
    """Counted along the sample, not along the pack."""
    source: str
    line: int
    fields: dict[str, float] | None = None
    group: int | None = None
    score: float | None = None
    part: AnswerPart | None = None
    images: Sequence[ImageSpan] = ()
    values: Values | None = None
    place: int | None = None

    @classmethod
    def of(cls, one: Sample, run: int) -> "Member":
        return cls(run, one.targets, *carried(one))


@dataclass(slots=True)
class Pack:
    """A forest of token trees, laid out depth first as runs of tokens. In a flat pack no tree branches.

    A run continues from the last token of its parent run (-1 for a root), and all its tokens share one loss weight.
    """

    ids: Ids
    run_length: Ids
    run_parent: Ids
    run_weight: NDArray[np.float32]
    members: Sequence[Member]
    values: Values | None = None
    """What a model's pass gave for each trained token. A token that samples share is there once."""
    sums: dict[str, NDArray[np.float64]] | None = None
    """What that pass gave for samples that are made from the pack's: `mismatched` and `alone`."""
    pixels: dict[str, Any] | None = None
    """By name, its images as the loader has decoded them."""

    def paths(self) -> Iterator[tuple[Member, list[slice]]]:
        """Each member, with the stretches of the pack that it is made of."""
        ends = np.cumsum(self.run_length).tolist()
        lengths, parents = self.run_length.tolist(), self.run_parent.tolist()
        for one in self.members:
            path, run = [], one.run
            while run >= 0:
                path.append(slice(ends[run] - lengths[run], ends[run]))
                run = parents[run]
            yield one, path[::-1]

    def samples(self) -> Iterator[Sample]:
        """The plain samples that were packed, each with its own targets."""
        rows = np.cumsum(self.run_weight.repeat(self.run_length) != 0) - 1 if self.values else None
        for one, path in self.paths():
            sample = Sample(np.concatenate([self.ids[part] for part in path]), one.targets, *carried(one))
            if self.values and rows is not None:
                own = np.concatenate([rows[part] for part in path])[sample.weights() != 0]
                sample.values = {name: values[own] for name, values in self.values.items()}
            yield sample
