"""The data that flows between the stages: records, samples and packs.

A record is a parsed row: a `Chat`, a `Document` or `Tokens`. It becomes samples, which are token sequences. A target
is a stretch of a sample that is trained. A pack holds many samples in one sequence.

These objects are made by the million, so they have slots and are not frozen, which would triple the cost of making
one. Treat them as immutable.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raysft.errors import Reject

IGNORE = -100
"""The label of a token that is not trained."""
_NO_TOKEN = b"\xff" * 4
"""The bytes of the id -1, which no token has."""

Ids = NDArray[np.int32]
Slice = tuple[Ids, int, int]
"""`(ids, start, end)` stands for `ids[start:end]`."""
Side = Literal["train", "eval"]
ObjectiveName = Literal["sft", "preference", "binary"]
Target = tuple[int, int, float]
"""`(start, end, weight)`: the tokens from `start` up to `end` are trained with this loss weight."""
Values = dict[str, NDArray[Any]]
"""Named arrays with a row for each trained token, such as a teacher's log-probabilities or an advantage."""


@dataclass(frozen=True, slots=True)
class Image:
    name: str
    """The checksum of the file's bytes, followed by the file's extension."""
    width: int
    height: int
    """The size is the one that the model's processor gets: turned upright, and within `images.max_pixels`."""
    data: bytes | None = field(default=None, compare=False, repr=False)
    """The file's bytes, which are kept here until the file is in a store."""


class ImageSpan(NamedTuple):
    """The tokens of a sample that stand for an image. They are never cut, and never trained."""

    start: int
    end: int
    image: Image
    patches: int
    """How many patches the vision tower computes for the image."""


class Omission(NamedTuple):
    """An omission says why a turn or a record is left out."""

    reason: str
    """A name from `accounting/table.py`."""
    detail: str
    """The cause and the remedy, for the user."""


class PartWeights(NamedTuple):
    """The loss weights within a message that is trained in part. The message's own weight scales them."""

    before: float
    """The weight of what the template writes before the text, such as reasoning."""
    text: list[tuple[int, float]]
    """The length and the weight of each piece of the text. The last piece ends where the content ends."""
    after: float
    """The weight of the tool calls and the end-of-turn token."""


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

    Arguments that are not a JSON object stay a string, and their turn is not trained.
    """
    extra: dict[str, Any] | None = None
    """Keys that go to the template as they are, such as `name` and `tool_call_id`."""
    parts: PartWeights | None = None
    structured: bool = False
    """Whether this is a tool's result that the data gives as an object. The content is then that object's JSON."""
    unread: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    """The message's keys that no format reads. The template gets those that it reads."""
    harm: str | None = field(default=None, compare=False, repr=False)
    """The name of the harm for which the parser left this turn untrained. Its tokens count as lost."""
    needs_prompt: bool = field(default=True, compare=False, repr=False)
    """Whether this turn is left untrained when the user's turn before it is empty."""


class Answer(NamedTuple):
    """An answer is a chain of messages with a score. Under `preference`, the answers to one message are a group."""

    start: int
    """The index of its first message. It is negative, so that it stays right when a system prompt is put in front."""
    length: int
    score: float
    """Higher is better."""

    def indices(self, chat: "Chat") -> range:
        start = len(chat.messages) + self.start
        return range(start, start + self.length)


@dataclass(slots=True)
class Chat:
    """A chat is a tree of messages with one root, listed depth first. It goes through the chat template."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    """Each is `{"type": "function", "function": schema}`."""
    only_last: bool | None = None
    """Whether only the last assistant turn of each branch is trained. None leaves that to the recipe's `train_on`."""
    variables: dict[str, Any] | None = None
    """Template variables of this record, such as `enable_thinking`."""
    fields: dict[str, float] | None = None
    """Numbers that travel with each sample into the batch."""
    left_out: list[Omission] | None = None
    """The turns that the parser dropped."""
    prompt: str | None = None
    """The text that decides between train and eval. None means all that stands before the first answer."""
    unread: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    """The record's keys that no format reads. The template gets those that it reads, as variables."""
    answers: list[Answer] | None = None
    """The scored answers, where the objective is not `sft`. All other messages are then context."""
    rendered: str | None = field(default=None, compare=False, repr=False)
    """The original text, where the messages were parsed out of a chat that some template had written."""
    images: dict[str, Any] | None = None
    """The images, by the marks that stand for them in the texts. Each is a location, and an `Image` once it is read."""
    builtin_tools: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """The names of the tools that the provider brings, such as web search. Most have no schema in `tools`."""


def trained_turns(chat: Chat, trains_last: bool) -> list[int]:
    """Return the indices of the assistant turns that are to be trained. `trains_last` is what the recipe says."""
    messages = chat.messages
    only_last = trains_last if chat.only_last is None else chat.only_last
    chains: Iterable[Sequence[int]] = [range(len(messages))]
    if chat.answers:
        chains = [answer.indices(chat) for answer in chat.answers]
    elif only_last:
        chains = leaf_paths(messages)
    turns: list[int] = []
    for chain in chains:
        assistant_turns = [index for index in chain if messages[index].role == "assistant"]
        if only_last:
            assistant_turns = assistant_turns[-1:]
        turns += assistant_turns
    return [index for index in dict.fromkeys(turns) if messages[index].weight != 0]


def leaf_paths(nodes: Sequence[Any]) -> Iterator[list[int]]:
    """Yield the indices along every path from the root to a leaf. The nodes are depth first and have a `parent`."""
    path: list[int] = []
    for index, node in enumerate(nodes):
        if path and path[-1] != node.parent:  # the node before was a leaf
            yield path.copy()
            while path and path[-1] != node.parent:
                path.pop()
        path.append(index)
    yield path


@dataclass(slots=True)
class Span:
    """A span is a stretch of text that needs no template."""

    text: str
    weight: float = 0.0
    markup: bool = False
    """Whether the text of a special token in it is meant as that token."""
    alone: bool = False
    """Whether tokenizing starts afresh here, so that no token joins it to the span before."""
    eos: bool = False
    """Whether the tokenizer's EOS follows, with this span's weight. An EOS text at its end is taken as that token."""


@dataclass(slots=True)
class Passage:
    """A passage is the text of one sample, before it is cut to length."""

    spans: list[Span]
    bos: Literal["never", "tokenizer", "always"] = "tokenizer"
    """Whether BOS opens it: never, where the tokenizer adds one by itself, or always. There is one at most."""
    cut: Literal["segment", "left"] | None = None
    """How it is cut when too long: into segments, or from the left, keeping BOS and targets. None asks the recipe."""


@dataclass(slots=True)
class Document:
    """A document is a record of plain text, which uses no chat template."""

    passages: list[Passage]
    prompt: str
    """The text that decides between train and eval: what precedes the first trained text, or all if all is trained."""
    fields: dict[str, float] | None = None
    left_out: list[Omission] | None = None
    score: float | None = None
    """The score of its trained text, under `binary`."""
    is_rendered: bool = False
    """Whether it is a chat in some template that was not parsed back into messages."""


@dataclass(slots=True)
class Tokens:
    """A record of a prompt and its completion, which are tokenized already."""

    prompt: list[int]
    completion: list[int]
    fields: dict[str, float] | None = None
    left_out: list[Omission] | None = None
    weights: list[float] | None = None
    """The loss weight of each token of the completion, where they are not all 1."""
    score: float | None = None
    """The score of its completion, under `binary`."""


Record = Chat | Document | Tokens


class Entry(NamedTuple):
    """An entry is one record of a file, or the reason why it was refused."""

    source: str
    """The file's name, as the user would type it."""
    line: int
    record: Record | Reject


class AnswerPart(NamedTuple):
    """This ties a sample to an answer, which takes several samples where the template rewrites its earlier turns."""

    answer: int
    """The answer's number in its group."""
    closes: bool = True
    """Whether the sample holds the answer's last turn."""
    mismatch: Ids | None = None
    """Under `binary`, an answer to another context, which KTO scores in place of this one."""


@dataclass(slots=True)
class Sample:
    """A sample is a token sequence with its targets. Its first token is never trained.

    Prefer `length`, `between` and `slices` to `ids`: a `SharedSample` has to put its `ids` together at each reading.
    """

    ids: Ids
    targets: list[Target]
    source: str = ""
    line: int = 0
    fields: dict[str, float] | None = None
    group: int | None = None
    """The samples of one record that have the same number here are a group, which always stays in one pack."""
    score: float | None = None
    """The score of its answer. Higher is better."""
    part: AnswerPart | None = None
    images: Sequence[ImageSpan] = ()
    values: Values | None = None
    """Numbers for each trained token. Unlike loss weights, they are not added up where samples share a token."""
    place: int | None = None
    """Its index in the list that `raysft.pack` was given."""

    @property
    def length(self) -> int:
        return len(self.ids)

    @property
    def trained_tokens(self) -> int:
        return sum(end - start for start, end, _ in self.targets)

    @property
    def slices(self) -> list[Slice]:
        """The slices that give its ids when they are joined."""
        return [(self.ids, 0, len(self.ids))]

    def between(self, start: int, end: int) -> Ids:
        return self.ids[start:end]

    def key(self) -> bytes:
        """Return bytes that are equal where the model's input is equal: both the ids and the images.

        Samples with a common prefix sort next to each other by this key.
        """
        if not self.images:
            return self.ids.tobytes()
        pieces: list[bytes] = []
        position = 0
        for span in self.images:
            pieces += (self.between(position, span.start).tobytes(), _NO_TOKEN, span.image.name.encode())
            position = span.start
        pieces.append(self.between(position, self.length).tobytes())
        return b"".join(pieces)

    def derived(self, ids: Ids, targets: list[Target]) -> "Sample":
        """Return a copy with other tokens and targets.

        It keeps the images that lie within its length. It has no `values`, since those belong to the old targets.
        """
        images = [span for span in self.images if span.end <= len(ids)] or ()
        values = None
        return Sample(
            ids,
            targets,
            self.source,
            self.line,
            self.fields,
            self.group,
            self.score,
            self.part,
            images,
            values,
            self.place,
        )

    def weights(self) -> NDArray[np.float32]:
        """Return the loss weight of each token."""
        weights = np.zeros(len(self.ids), np.float32)
        for start, end, weight in self.targets:
            weights[start:end] = weight
        return weights

    def labels(self) -> NDArray[np.int64]:
        """Return the labels unshifted, as transformers takes them."""
        return np.where(self.weights() > 0, self.ids, IGNORE).astype(np.int64)


@dataclass(slots=True)
class Member:
    """A member is a sample in a pack. Its tokens are the path from a root to the end of the run `run`.

    The other fields are those of `Sample`. They are passed by position, since keywords would double the cost.
    """

    run: int
    targets: list[Target]
    """They are counted along the sample, not along the pack."""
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
    def of(cls, sample: Sample, run: int) -> "Member":
        return cls(
            run,
            sample.targets,
            sample.source,
            sample.line,
            sample.fields,
            sample.group,
            sample.score,
            sample.part,
            sample.images,
            sample.values,
            sample.place,
        )

    def to_sample(self, ids: Ids) -> Sample:
        return Sample(
            ids,
            self.targets,
            self.source,
            self.line,
            self.fields,
            self.group,
            self.score,
            self.part,
            self.images,
            self.values,
            self.place,
        )


@dataclass(slots=True)
class Pack:
    """A pack is a forest of token trees, laid out depth first. In a flat pack no tree branches.

    Its tokens are divided into runs. A run continues from the last token of its parent run (-1 for a root), and all
    its tokens have one loss weight. The samples `5 6 7` and `5 6 8 9`, trained after their second token, make:

        ids          5 6 | 7 | 8 9
        run_length    2    1    2
        run_parent   -1    0    0
        run_weight    0    1    1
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
    """Its images by name, as the loader has decoded them."""

    def paths(self) -> Iterator[tuple[Member, list[slice]]]:
        """Yield each member with the slices of the pack that it is made of, from the root on."""
        lengths = self.run_length.tolist()
        parents = self.run_parent.tolist()
        ends = np.cumsum(self.run_length).tolist()
        for member in self.members:
            path = []
            run = member.run
            while run >= 0:
                path.append(slice(ends[run] - lengths[run], ends[run]))
                run = parents[run]
            yield member, path[::-1]

    def samples(self) -> Iterator[Sample]:
        """Yield the samples that were packed, each with its own targets."""
        value_rows = None  # for each trained token of the pack, its row in `values`
        if self.values:
            value_rows = np.cumsum(self.run_weight.repeat(self.run_length) != 0) - 1
        for member, path in self.paths():
            sample = member.to_sample(np.concatenate([self.ids[run] for run in path]))
            if self.values and value_rows is not None:
                rows = np.concatenate([value_rows[run] for run in path])[sample.weights() != 0]
                sample.values = {name: values[rows] for name, values in self.values.items()}
            yield sample
