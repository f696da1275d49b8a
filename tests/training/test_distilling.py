"""`loss: distill`, against the divergence from the teacher's own logits."""

import gc
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, TrainingArguments

import raysft
from raysft.errors import RaysftError, UsageError
from raysft.modeling import chunks
from raysft.modeling.chunks import Head
from raysft.modeling.teacher import stored_scores, teacher_of, token_losses
from raysft.recipe.training import TrainOptions
from raysft.training import loop
from raysft.training.evaluation import evaluate
from tests.loading.stores import gradient, random_samples, tree_samples, write_store
from tests.training.grouped import first_step, nearby_model
from tests.training.runs import run_here, started_at, weights


@pytest.fixture(scope="module")
def trees(tmp_path_factory, shallow_model):
    train = {"trees": tree_samples(20, weights=(0.5, 1)), "plain": random_samples(10)}
    return write_store(
        tmp_path_factory.mktemp("trees"), train, {"trees": tree_samples(4, 1)}, model=shallow_model, layout="tree"
    )


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, tiny_model):
    """It has more rows than the tokenizer has tokens."""
    folder = nearby_model(tiny_model, tmp_path_factory.mktemp("teacher"))
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.resize_token_embeddings(576)
    model.save_pretrained(folder)
    return folder


def divergence(student, teacher, samples, top_k, sft_weight):
    total = weight = 0
    for sample in samples:
        ids, weights = torch.tensor(sample.ids)[None].long(), torch.tensor(sample.weights()[1:])
        ours = student(input_ids=ids).logits[0, :-1].double().softmax(-1)
        theirs = teacher(input_ids=ids).logits[0, :-1, :512].detach().double().softmax(-1)
        losses = -sft_weight * ours.gather(1, ids[0, 1:, None]).log()[:, 0]
        if top_k < 512:
            top = theirs.topk(top_k).indices
            theirs, ours = (
                torch.cat([some := one.gather(1, top), 1 - some.sum(1, keepdim=True)], 1) for one in (theirs, ours)
            )
        total += ((losses + (theirs * (theirs / ours).log()).sum(1)) * weights).sum()
        weight += float(weights.sum())
    return total / weight


@pytest.mark.parametrize(
    "options", [{"top_k": 512}, {"top_k": 8, "sft_weight": 0.5}, {"top_k": 8, "attention": "padded"}]
)
def test_the_loss_and_gradient_are_the_divergence_s_to_the_stored_precision(trees, teacher, options, tmp_path):
    figures, found, worker = first_step(trees, tmp_path, teacher=teacher, **options)
    student, taught = (AutoModelForCausalLM.from_pretrained(one) for one in (trees.model, teacher))
    samples = [one for at in worker.batches.plan.packs(0) for one in trees.pack(at).samples()]
    loss, wanted = gradient(
        student, [divergence(student, taught, samples, options["top_k"], options.get("sft_weight", 0))]
    )
    assert float(figures[0]) == pytest.approx(loss, rel=2e-3) and (found - wanted).norm() < 4e-3 * wanted.norm()


@pytest.mark.parametrize("head", [Head(), Head(0.5, 3.0)])
def test_the_chunks_own_gradient_is_that_of_the_plain_loss(head, monkeypatch):
    monkeypatch.setattr(chunks, "_MOST_ROWS", 4)
    torch.manual_seed(0)
    layer, hidden, ids = torch.nn.Linear(8, 50), torch.randn(11, 8, requires_grad=True), torch.randint(50, (11,))
    _, rest, top, top_ids = stored_scores(3 * torch.randn(11, 50), ids, 5, 50)[None].split([1, 1, 5, 5], -1)
    teacher, scales = teacher_of({"top_logprobs": top, "rest": rest[..., 0], "top_ids": top_ids}, 0.3), torch.rand(11)
    fast = chunks.chunked_loss(layer, head, hidden, ids, scales, teacher)
    slow = (token_losses(head.logits(layer(hidden)), ids, teacher) * scales).sum()
    with torch.no_grad():
        torch.testing.assert_close(chunks.chunked_loss(layer, head, hidden, ids, scales, teacher), slow)
    found, wanted = ([one, *torch.autograd.grad(one, [hidden, *layer.parameters()])] for one in (fast, slow))
    torch.testing.assert_close(found, wanted)


def test_a_student_learns_with_no_teacher_in_memory_resumes_exactly_and_is_evaluated(
    trees, teacher, tmp_path, monkeypatch
):
    options, step = (
        {"teacher": teacher, "top_k": 5, "steps": 6, "checkpoint_every": 2, "lora_rank": 4},
        loop.Worker.train_step,
    )

    def watched(worker, batches, asked):
        if batches[0]["step"] == 0:
            assert not [one for one in gc.get_objects() if type(one) is torch.nn.Embedding and len(one.weight) == 576]
        step(worker, batches, asked)

    gc.collect()
    monkeypatch.setattr(loop.Worker, "train_step", watched)
    events = run_here(trees, tmp_path / "whole", **options)
    before, after = (one["eval_loss"] for one in events if "evaluated" in one)
    assert after < before and any("scored" in one for one in events)
    monkeypatch.undo()
    assert not any("scored" in one for one in run_here(trees, tmp_path / "broken", stop_at=3, **options))
    assert started_at(run_here(trees, tmp_path / "broken", **options)) == 2
    assert weights(tmp_path / "whole/model").equal(weights(tmp_path / "broken/model"))
    assert evaluate(trees.path, TrainOptions(model=str(tmp_path / "whole/model")))["loss"] == pytest.approx(
        after, rel=1e-4
    )
    with pytest.raises(RaysftError, match="loss was distill and is now None"):
        run_here(trees, tmp_path / "broken", **options | {"teacher": None, "steps": 8})


def test_store_trainer_has_the_same_loss(trees, teacher, tmp_path):
    wanted = first_step(trees, tmp_path / "ours", teacher=teacher, top_k=8)[0]
    arguments = TrainingArguments(
        tmp_path, max_steps=1, per_device_train_batch_size=6, save_strategy="no", report_to=[]
    )
    model = AutoModelForCausalLM.from_pretrained(trees.model)
    trainer = raysft.StoreTrainer(model, arguments, store=trees, teacher=teacher, top_k=8)
    assert trainer.train().training_loss == pytest.approx(float(wanted[0]), rel=1e-5)


def test_a_missing_teacher_or_one_with_another_tokenizer_is_refused(trees, tiny_model, tmp_path):
    with pytest.raises(UsageError, match="Name it with --teacher"):
        run_here(trees, tmp_path, loss="distill")
    other = Path(nearby_model(tiny_model, tmp_path / "other"), "tokenizer.json")
    other.write_text(other.read_text().replace("<|im_end|>", "<|end|>"))
    with pytest.raises(RaysftError, match="another tokenizer"):
        run_here(trees, tmp_path, teacher=str(other.parent))
