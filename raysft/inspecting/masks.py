"""Turn a pack into text with loss weights, which the terminal and the report draw.

A pack's tokens and weights are read from the tensors of the training collator, so what is drawn is what is trained.
A pack is shown as trees, and a plain sample is a tree with no fork. A block is a stretch of a tree's tokens that goes
up to the next fork, or to the end of a sample.
"""

import codecs
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

from raysft.accounting.secrets import parts_without_secrets
from raysft.inspecting.vocabulary import Vocabulary
from raysft.types import ImageSpan, Member, Pack, Sample

_ESCAPE_BAD_BYTES = "backslashreplace"


class ShownToken(NamedTuple):
    index_in_pack: int
    id: int
    position: int
    parent: int
    """The index of the token that predicts it, or -1."""
    weight: float
    text: str
    """The characters that it completes. This is empty if it is only the start of one."""
    special: bool
    is_secret: bool = False
    """Whether it is a part of a secret, such as an API key. Its text is then masked."""


class ShownText(NamedTuple):
    """This is some text of one loss weight, or one special token. Text with weight 0 is not trained."""

    text: str
    weight: float = 0
    special: bool = False


class Nesting(NamedTuple):
    """This says where a block or a message stands in its tree."""

    depth: int = 0
    """The number of forks above it."""
    is_branch: bool = False
    """Whether it starts at a fork. If not, it is the root, or it goes on from what stands before it."""
    is_last: bool = True
    """Whether it is the last branch of its fork."""

    def child(self, *, is_branch: bool, is_last: bool) -> "Nesting":
        depth = self.depth + 1 if is_branch else self.depth
        return Nesting(depth, is_branch, is_last)


@dataclass
class Block:
    nesting: Nesting
    tokens: list[ShownToken] = field(default_factory=list)
    ending_members: list[Member] = field(default_factory=list)
    """The samples whose last token is this block's last."""

    @property
    def texts(self) -> list[ShownText]:
        return shown_texts(self.tokens)


@dataclass
class ShownTree:
    blocks: list[Block]
    """They are in depth-first order."""

    @property
    def tokens(self) -> list[ShownToken]:
        return [token for block in self.blocks for token in block.tokens]

    @property
    def members(self) -> list[Member]:
        return [member for block in self.blocks for member in block.ending_members]

    @property
    def trained_tokens(self) -> int:
        return sum(token.weight > 0 for token in self.tokens)


class _Layout(NamedTuple):
    """These are the tokens of a pack or a sample as a model gets them."""

    ids: list[int]
    positions: list[int]
    subtree_ends: list[int]
    weight_of_target: dict[tuple[int, int], float]
    """The children of a token all differ, so a target is known by the token that predicts it and by its own id."""


class _Ancestor(NamedTuple):
    """A token that later tokens attend to."""

    index_in_pack: int
    pending_bytes: bytes
    """The start of a character, which each of its children goes on with."""


_NO_ANCESTOR = _Ancestor(-1, b"")


def shown_texts(tokens: list[ShownToken]) -> list[ShownText]:
    """Join neighbouring tokens of equal weight. Each special token stays apart."""
    visible_tokens = [token for token in tokens if token.text]
    texts: list[ShownText] = []
    for (weight, special), run in groupby(visible_tokens, lambda token: (token.weight, token.special)):
        if special:
            texts += [ShownText(token.text, weight, special=True) for token in run]
        else:
            texts.append(ShownText("".join(token.text for token in run), weight))
    return texts


def shown_trees(pack: Pack, vocabulary: Vocabulary) -> list[ShownTree]:
    tokens = shown_tokens(pack, vocabulary)
    child_counts = Counter(token.parent for token in tokens)
    last_child = {token.parent: token.index_in_pack for token in tokens}
    run_ends = pack.run_length.cumsum().tolist()
    members_by_last_token = defaultdict(list)
    for member in pack.members:
        members_by_last_token[run_ends[member.run] - 1].append(member)

    trees: list[ShownTree] = []
    block_of_token: list[Block] = []
    for index, token in enumerate(tokens):
        is_branch = child_counts[token.parent] > 1
        if token.parent < 0:
            trees.append(ShownTree([Block(Nesting())]))
        elif is_branch or token.parent in members_by_last_token:
            above = block_of_token[token.parent].nesting
            trees[-1].blocks.append(Block(above.child(is_branch=is_branch, is_last=last_child[token.parent] == index)))
        block = trees[-1].blocks[-1]
        block.tokens.append(token)
        block.ending_members += members_by_last_token.get(index, ())
        block_of_token.append(block)
    return trees


def shown_tokens(pack: Pack, vocabulary: Vocabulary) -> list[ShownToken]:
    from raysft.loading.image_keys import image_spans_of

    return _decode(_collated(pack), image_spans_of(pack), vocabulary)


def sample_tokens(sample: Sample, vocabulary: Vocabulary) -> list[ShownToken]:
    """Return the tokens of one sample with the weights of its own targets. This needs no collator, and so no torch."""
    ids = sample.ids.tolist()
    weights = sample.weights().tolist()
    weight_of_target = {(index - 1, ids[index]): weight for index, weight in enumerate(weights)}
    layout = _Layout(ids, list(range(len(ids))), [len(ids)] * len(ids), weight_of_target)
    return _decode(layout, sample.images, vocabulary)


def _collated(pack: Pack) -> _Layout:
    from raysft.loading.collate import Collator  # this loads torch, which `inspect` without a model does not need

    members_without_images = [replace(member, images=()) for member in pack.members]
    collator = Collator(pad_id=0, pad_to_multiple_of=1, fields=())
    batch = collator([replace(pack, members=members_without_images, values=None)])

    def column(key: str) -> list:
        return list(batch[key][0].tolist())

    targets = zip(column("target_index"), column("target_ids"), strict=True)
    weight_of_target = dict(zip(targets, column("target_weights"), strict=True))
    return _Layout(column("input_ids"), column("position_ids"), column("subtree_end"), weight_of_target)


def _decode(layout: _Layout, images: Sequence[ImageSpan], vocabulary: Vocabulary) -> list[ShownToken]:
    ids, positions, subtree_ends, weight_of_target = layout
    tokens: list[ShownToken] = []
    ancestors: list[_Ancestor] = []
    for index, token_id in enumerate(ids):
        while ancestors and subtree_ends[ancestors[-1].index_in_pack] <= index:
            ancestors.pop()
        parent, pending_bytes = ancestors[-1] if ancestors else _NO_ANCESTOR
        data, special = vocabulary(token_id)
        if not special:
            data = pending_bytes + data
        elif pending_bytes:  # the character is never finished, so its bytes are shown with the token that began it
            broken_text = tokens[parent].text + pending_bytes.decode(errors=_ESCAPE_BAD_BYTES)
            tokens[parent] = tokens[parent]._replace(text=broken_text)
        is_leaf = subtree_ends[index] == index + 1
        text, used_bytes = codecs.utf_8_decode(data, _ESCAPE_BAD_BYTES, is_leaf)
        weight = weight_of_target.get((parent, token_id), 0.0)
        tokens.append(ShownToken(index, token_id, positions[index], parent, weight, text, special))
        ancestors.append(_Ancestor(index, data[used_bytes:]))
    _describe_images(tokens, images)
    _mask_secrets(tokens)
    return tokens


def _describe_images(tokens: list[ShownToken], images: Sequence[ImageSpan]) -> None:
    """Give the first token of each image a description as its text, and its other tokens no text."""
    for start, end, image, _ in images:
        tokens[start:end] = [token._replace(text="") for token in tokens[start:end]]
        extent = f"{end - start:,} tokens from position {tokens[start].position:,}"
        description = f"image {image.name[:8]}, {image.width}×{image.height}, {extent}"
        tokens[start] = tokens[start]._replace(text=description, special=True)


def _mask_secrets(tokens: list[ShownToken]) -> None:
    for index, text in enumerate(parts_without_secrets([token.text for token in tokens])):
        if text != tokens[index].text:
            tokens[index] = tokens[index]._replace(text=text, is_secret=True)
