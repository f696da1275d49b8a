import pickle

import pytest
import torch
from tokenizers import processors
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from raysft import RaysftError, VerdictCollator

RECORDS = [
    {"text": "<|im_start|>the quick brown fox jumps", "reward": 1, "I-sample": 0, "I-all": 0, "y": 1, "step": 3},
    {"text": "the sea", "reward": 0.25, "I-sample": 2, "I-all": 4, "y": 0, "step": 4},
]
TEXTS = {"accept": " answer<|im_end|>", "reject": " question<|im_end|>"}


@pytest.fixture(scope="module")
def tokenizer(tiny_tokenizer):
    """Return a tokenizer that adds BOS by itself."""
    loaded = AutoTokenizer.from_pretrained(tiny_tokenizer)
    bos = processors.TemplateProcessing(single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    loaded.backend_tokenizer.post_processor = bos
    return loaded


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_verdict_occurs_once_straight_after_the_prompt_and_is_alone_trained(tokenizer, side):
    collator = pickle.loads(pickle.dumps(VerdictCollator(tokenizer, padding_side=side, **TEXTS)))
    (batch,) = DataLoader(RECORDS, batch_size=2, collate_fn=collator)
    assert set(batch) == {"input_ids", "attention_mask", "labels", "label_mask", "reward", "I-sample", "I-all", "step"}
    for row, (record, verdict) in enumerate(zip(RECORDS, TEXTS.values(), strict=True)):
        prompt = tokenizer.encode(record["text"])
        answer = tokenizer.encode(verdict, add_special_tokens=False)
        real = batch["attention_mask"][row] == 1
        assert prompt[0] == 0 and batch["input_ids"][row][real].tolist() == prompt + answer
        assert batch["labels"][row][real].tolist() == [-100] * len(prompt) + answer
    assert torch.equal(batch["label_mask"] == 1, batch["labels"] != -100)
    assert batch["attention_mask"][1, 0 if side == "left" else -1] == 0
    assert batch["reward"].dtype == torch.float32 and batch["reward"].tolist() == [1, 0.25]


def test_truncation_cuts_the_prompt_from_the_left_and_keeps_bos_and_the_verdict(tokenizer):
    whole = VerdictCollator(tokenizer, **TEXTS)(RECORDS[:1])["input_ids"][0].tolist()
    cut = VerdictCollator(tokenizer, max_length=5, **TEXTS)(RECORDS[:1])
    assert len(whole) > 5 and cut["input_ids"][0].tolist() == [0, *whole[-4:]]
    assert tokenizer.decode(cut["input_ids"][cut["label_mask"] == 1]) == TEXTS["accept"]


def test_a_record_with_no_verdict_is_an_error_that_names_it(tiny_tokenizer):
    with pytest.raises(RaysftError, match=r"record 1 of the batch.*`I-all` is 0"):
        VerdictCollator(tiny_tokenizer)([RECORDS[0], RECORDS[0] | {"reward": 0}])


def test_a_transformers_trainer_trains_on_raw_records(tiny_model, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    collator = VerdictCollator(tiny_model, **TEXTS)
    before = model(**collator(RECORDS)).loss.item()
    arguments = TrainingArguments(
        tmp_path,
        max_steps=3,
        learning_rate=1e-2,
        remove_unused_columns=False,
        report_to=[],
        save_strategy="no",
        use_cpu=True,
    )
    Trainer(model, arguments, data_collator=collator, train_dataset=RECORDS).train()
    assert model(**collator(RECORDS)).loss.item() < before
