from collections.abc import Iterator

import numpy as np
import pytest
from tokenizers import Tokenizer

from raysft.errors import RaysftError, UsageError
from raysft.samples.memory import per_token_view, samples_from_ids, samples_from_messages, samples_from_strings
from tests.reading.entries import marked
from tests.support import chat


@pytest.fixture
def tokenizer(tiny_tokenizer):
    return Tokenizer.from_file(f"{tiny_tokenizer}/tokenizer.json")


def test_the_per_token_view_is_the_original_worked_example():
    (sample,) = samples_from_ids([[5, 6]], [np.array([7, 8])])
    view = per_token_view([sample])
    assert isinstance(view, Iterator)
    examples = list(view)
    assert [{key: array.tolist() for key, array in example.items()} for example in examples] == [
        {"input_ids": [[5, 6]], "attention_mask": [[1, 1]], "labels": [[-100, 7]]},
        {"input_ids": [[5, 6, 7]], "attention_mask": [[1, 1, 1]], "labels": [[-100, -100, 8]]},
    ]
    assert all(array.dtype == np.int64 for example in examples for array in example.values())
    assert sample.labels().tolist() == [-100, -100, 7, 8]


def test_one_sample_has_the_summed_loss_of_its_per_token_view(tiny_model):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    (sample,) = samples_from_ids([[5, 6, 9]], [[7, 8, 30, 2]])
    whole = model(torch.tensor(sample.ids[None]).long(), labels=torch.tensor(sample.labels()[None])).loss * 4
    parts = [
        torch.nn.functional.cross_entropy(
            model(torch.tensor(example["input_ids"])).logits[0], torch.tensor(example["labels"][0])
        )
        for example in per_token_view(sample)
    ]
    assert sum(parts).item() == pytest.approx(whole.item(), rel=1e-5)


def test_only_the_reply_to_messages_is_trained(tiny_tokenizer, tokenizer):
    (sample,) = samples_from_messages([chat("one", "earlier", "two")["messages"]], ["reply"], tiny_tokenizer)
    text = marked(sample, tokenizer)
    assert "earlier" in text and text.count("«") == 1 and "assistant\n«reply<|im_end|>»" in text


def test_strings_are_tokenized_together_with_no_eos_and_lose_no_character(tiny_tokenizer, tokenizer):
    (sample,) = samples_from_strings(["over th"], ["e sea"], tiny_tokenizer)
    assert sample.ids.tolist() == tokenizer.encode("over the sea").ids
    assert marked(sample, tokenizer) == "over« the sea»"


def test_a_long_pair_is_not_cut(tiny_tokenizer):
    (sample,) = samples_from_strings(["the"], [" the" * 5000], tiny_tokenizer)
    assert sample.trained_tokens == 5000


def test_mistakes_name_their_place(tiny_tokenizer):
    with pytest.raises(UsageError, match="2 prompts and 1 completions"):
        samples_from_strings(["a", "b"], ["c"], tiny_tokenizer)
    with pytest.raises(UsageError, match="1 conversations and 0 replies"):
        samples_from_messages([[]], [], tiny_tokenizer)
    with pytest.raises(UsageError, match=r"completions\[0\] should be a list of token ids"):
        samples_from_ids([[1]], [[2.5]])
    with pytest.raises(RaysftError, match="index 1 gives no sample"):
        samples_from_strings(["a", "b"], ["c", ""], tiny_tokenizer)
