"""A store's samples as text."""

from tokenizers import Tokenizer


def decoded(store, side="train"):
    """Each sample, its whole text and its trained stretches."""
    tokenizer = Tokenizer.from_str(store.tokenizer_files()["tokenizer.json"].decode())

    def text(ids):
        return tokenizer.decode(ids.tolist(), skip_special_tokens=False)

    return [
        (sample, text(sample.ids), [text(sample.ids[start:end]) for start, end, _ in sample.targets])
        for sample in store.samples(side)
    ]


def texts(store, side="train"):
    return [whole for _, whole, _ in decoded(store, side)]


def answers(store, side="train"):
    return sorted(answer.removesuffix("<|im_end|>") for _, _, trained in decoded(store, side) for answer in trained)


def lines(store, side="train"):
    return sorted({sample.line for sample in store.samples(side)})
