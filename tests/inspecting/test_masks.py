"""What is drawn is what the packs hold."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from raysft.inspecting.masks import shown_trees
from raysft.inspecting.vocabulary import Spelling, load_vocabulary
from raysft.packing.packs import pack_samples
from raysft.types import Sample

TEXT = "Hello  wörld,\n\t自行车 🚲 \ufffd end"


def one_byte_each(token):
    return Spelling(bytes([token]))


def spelled(vocabulary, ids):
    return b"".join(vocabulary(token).data for token in ids).decode()


def paths(tree):
    """Yield each sample's tokens, found through the tokens' parents."""
    tokens = {token.index_in_pack: token for token in tree.tokens}
    for block in tree.blocks:
        for member in block.ending_members:
            path = [block.tokens[-1]]
            while path[-1].parent >= 0:
                path.append(tokens[path[-1].parent])
            yield member, path[::-1]


@given(
    st.lists(
        st.tuples(st.text("a自行🚲🚳", min_size=1, max_size=5), st.sampled_from([0.5, 1, 2])), min_size=1, max_size=6
    )
)
@pytest.mark.parametrize("layout", ["flat", "tree"])
def test_every_path_reads_as_its_sample_though_branches_part_inside_a_character(layout, answers):
    samples = []
    for text, weight in answers:
        ids = np.array(list(f"q{text}".encode()), np.int32)
        samples.append(Sample(ids, [(1, len(ids), weight)], "file", 1))
    trees = [tree for pack in pack_samples(samples, 200, layout) for tree in shown_trees(pack, one_byte_each)]
    drawn = [path for tree in trees for _, path in paths(tree)]
    assert sorted("".join(token.text for token in path) for path in drawn) == sorted(f"q{text}" for text, _ in answers)
    assert all([token.position for token in path] == list(range(len(path))) for path in drawn)
    drawn_weight = sum(token.weight for tree in trees for token in tree.tokens)
    assert drawn_weight == sum(sample.weights().sum() for sample in samples)


def test_a_character_that_is_cut_off_shows_as_its_bytes():
    ids = np.array(list("a自".encode())[:-1], np.int32)
    (pack,) = pack_samples([Sample(ids, [(1, 3, 1.0)])], 8)
    assert [piece.text for piece in shown_trees(pack, one_byte_each)[0].blocks[0].texts] == ["a", "\\xe8\\x87"]


def test_byte_level_tokens_spell_their_text(tiny_tokenizer):
    data = Path(tiny_tokenizer, "tokenizer.json").read_bytes()
    vocabulary = load_vocabulary({"tokenizer.json": data})
    ids = Tokenizer.from_buffer(data).encode(TEXT).ids
    assert spelled(vocabulary, ids) == TEXT
    assert not any(vocabulary(token).special for token in ids)
    assert vocabulary(2) == (b"<|im_end|>", True)


def test_sentencepiece_style_tokens_keep_their_spaces_and_fall_back_on_bytes():
    pieces = ["<unk>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    id_of_piece = {piece: token_id for token_id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(id_of_piece, [("▁", "a")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    vocabulary = load_vocabulary({"tokenizer.json": tokenizer.to_str().encode()})
    assert spelled(vocabulary, tokenizer.encode(f"a a{TEXT}").ids) == f" a a{TEXT}"
