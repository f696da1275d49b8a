"""What makes a step fast, and what the log says of it."""

import re
import shutil

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import raysft
from raysft import files
from raysft.errors import RaysftError
from raysft.loading.collate import Collator
from raysft.modeling import chunks
from raysft.packing.packs import flat_pack
from raysft.training import checked
from raysft.training.loop import Worker
from raysft.training.optimizer import make_optimizer
from raysft.training.reporting.flops import cost_of
from raysft.training.reporting.metrics import Metrics
from tests.loading.stores import random_samples, tiny, tree_samples, write_store
from tests.support import read_jsonl
from tests.training.runs import BARE, assert_same_training, model_folder, run_here, spec_for


@pytest.fixture
def compiler(monkeypatch):
    """Counts the graphs that are compiled, and runs them through `change` with no code generation."""

    class Compiler:
        def __init__(self):
            self.graphs, self.change = 0, lambda outputs: outputs

    def backend(graph, inputs):
        found.graphs += 1
        return lambda *given: found.change(graph(*given))

    found = Compiler()
    monkeypatch.setattr(chunks, "_MOST_ROWS", 64)  # compiled, every chunk is filled up to its full size
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        yield found
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("flat", {"attention": "varlen"}),
        ("tree", {"attention": "varlen", "gradient_checkpointing": True}),
        ("tree", {"attention": "sdpa", "lora_rank": 2}),
    ],
)
def test_twenty_different_batches_cause_no_second_compile(compiler, tmp_path, tiny_model, layout, options):
    samples = tree_samples(120)
    store = write_store(tmp_path / "store", {"t": samples}, {"t": samples[:9]}, model=tiny_model, layout=layout)
    packs = sum(shard.packs for shard in store.shards())
    options = {**options, "steps": 10, "global_batch": 4, "micro_batch": 2, "eval_every": 7, "checkpoint_every": 0}
    assert packs > 20
    events = run_here(store, tmp_path / "compiled", compile=True, **options)
    assert events[0]["compiled"] and compiler.graphs == 2  # a block, and the cross-entropy
    run_here(store, tmp_path / "plain", **options | {"eval_every": 0})
    assert compiler.graphs == 2
    assert_same_training(tmp_path / "compiled/model", tmp_path / "plain/model", tiny_model)


def test_adapted_experts_cause_no_compile_after_the_start(compiler, tmp_path):
    model = model_folder(tmp_path / "model", "qwen3_moe")
    store = write_store(tmp_path / "store", {"t": tree_samples(60)}, model=model, layout="tree")
    graphs = []
    spec = spec_for(store, tmp_path / "run", compile=True, lora_rank=2, steps=3, **BARE)
    worker = Worker(spec, torch.device("cpu"), lambda event: graphs.append(compiler.graphs))
    worker.run(0)
    assert worker.batches.collator.fixed_shape and len(set(graphs)) == 1 and graphs[0] < 8


def test_each_kind_of_block_is_compiled_once(compiler, tmp_path):
    model = model_folder(tmp_path / "model", "gemma3_text")
    store = write_store(tmp_path / "store", {"t": tree_samples(60)}, model=model, layout="tree")
    events = run_here(store, tmp_path / "run", compile=True, attention="varlen", steps=3, **BARE)
    assert events[0]["compiled"] and compiler.graphs == 3  # a block with a window, one without, the cross-entropy


@pytest.mark.parametrize("change", [lambda outputs: [one * 1.1 for one in outputs], lambda outputs: 1 / 0])
def test_a_compiler_that_fails_or_differs_is_dropped_with_a_notice(compiler, store, tmp_path, change):
    compiler.change = change
    notice, started = run_here(store, tmp_path / "compiled", compile=True, steps=2)[:2]
    assert notice["notice"].startswith("The model is not compiled") and not started["compiled"]
    run_here(store, tmp_path / "plain", steps=2, **BARE)
    assert_same_training(tmp_path / "compiled/model", tmp_path / "plain/model", store.model)


class Recorded(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function.overloadpacket.__name__, args))
        return function(*args, **(kwargs or {}))


def first_step(store, run, **options):
    """A started worker, and the operations of its first step's micro-batches."""
    worker = Worker(spec_for(store, run, **options), torch.device("cpu"), lambda event: None)
    worker.start(0)
    batches = next(worker.batches.by_step())
    with Recorded() as recorded:
        worker.accumulate(batches)
    return worker, recorded.calls


@pytest.mark.parametrize("attention", ["sdpa", "varlen"])
def test_no_micro_batch_reads_a_value_back_from_the_device(store, tmp_path, attention):
    names = {name for name, _ in first_step(store, tmp_path, attention=attention)[1]}
    assert "mm" in names and not names & {"_local_scalar_dense", "nonzero", "equal", "is_nonzero", "masked_select"}


def test_bf16_reaches_the_experts_and_the_residual_stream_while_weights_stay_float32(store, tmp_path):
    model = model_folder(tmp_path / "moe", "qwen3_moe")
    worker, calls = first_step(store, tmp_path / "run", model=model, precision="bf16")
    products = [(name, given[0].dtype) for name, given in calls if name in ("mm", "_grouped_mm")]
    assert set(products) == {("mm", torch.bfloat16), ("_grouped_mm", torch.bfloat16)}
    assert {(one.dtype, one.grad.dtype) for one in worker.model.parameters()} == {(torch.float32, torch.float32)}
    with torch.autocast("cpu", torch.bfloat16):
        states = worker.model(torch.tensor([[3, 4]]), output_hidden_states=True).hidden_states
    assert {state.dtype for state in states[:-1]} == {torch.bfloat16}
    run_here(store, tmp_path / "bf16", model=model, precision="bf16", steps=3, micro_batch=3, **BARE)
    run_here(store, tmp_path / "fp32", model=model, steps=3, micro_batch=3, **BARE)
    assert_same_training(tmp_path / "bf16/model", tmp_path / "fp32/model", model, 0.4)


@pytest.mark.parametrize("frozen", [False, True])
def test_the_flops_are_those_that_torch_counts(frozen):
    model, (sample,) = tiny("llama", "eager"), random_samples(1, 3)
    model.model.layers.requires_grad_(not frozen)
    batch, length = Collator(0, "padded", pad_to_multiple_of=1)([flat_pack([sample])]), len(sample.ids)
    raysft.loss(model, batch)
    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: added_product}) as counter:
        raysft.loss(model, batch).backward()
    masked_pairs = length**2 - length * (length - 1) / 2  # eager attention computes them too
    assert cost_of(model).flops(batch) == pytest.approx(counter.get_total_flops() - 12 * 32 * 2 * masked_pairs, 1e-3)


def added_product(total, one, other, **others):
    return 2 * one[0] * one[1] * other[1]


@pytest.mark.parametrize("columns", [6, 3], ids=["whole", "a slice"])
def test_the_optimizer_updates_a_weight_as_plain_adamw_does(store, tmp_path, columns):
    ours, plain = (torch.nn.Parameter(torch.ones(8, 6)[:, :columns]) for _ in range(2))
    optimizer = make_optimizer(spec_for(store, tmp_path, weight_decay=0.1), torch.nn.ParameterList([ours]))
    for weight, steps in ((ours, optimizer), (plain, torch.optim.AdamW([plain], weight_decay=0.1))):
        weight.grad = torch.arange(weight.numel()).cos().view_as(weight)
        steps.step()
    torch.testing.assert_close(ours, plain, atol=1e-6, rtol=0)
    assert bool(optimizer.defaults["fused"]) == (columns == 6)


def test_only_the_chosen_experts_count():
    two, four = (cost_of(tiny("qwen3_moe", num_experts_per_tok=chosen)).per_token for chosen in (2, 4))
    assert four - two == 6 * 2 * 2 * (3 * 32 * 16)


def test_the_log_gives_mfu_peak_memory_and_the_time_left(store, tmp_path, capsys):
    step = next(event for event in run_here(store, tmp_path, steps=2, peak_tflops=0.5) if "step" in event)
    assert step["mfu"] == pytest.approx(step["flops"] / step["seconds"] / 0.5e12) and step["peak_memory"] > 1e8
    metrics = Metrics(str(tmp_path), 0, 101, 1)
    metrics.record({**step, "seconds": 40.0, "mfu": 0.456, "peak_memory": 12.3e9})
    metrics.record({**step, "step": 1, "seconds": 2.0, "mfu": None, "flops": 3e12})
    metrics.close()
    first, second = capsys.readouterr().err.splitlines()[-2:]
    assert re.search(r"45\.6% MFU, 12\.3 GB peak memory, .* 1:06:40 left", first)
    assert re.search(r"1\.5 TFLOP/s, .* 0:03:18 left", second)


@pytest.mark.parametrize(
    ("options", "named", "unnamed"),
    [
        ({"micro_batch": 3}, "lower --micro-batch (now 3), or use --gradient-checkpointing", "more --workers"),
        (
            {"micro_batch": 1, "gradient_checkpointing": True, "lora_rank": 2},
            "lower --max-length (now 64)",
            "--micro-batch",
        ),
    ],
)
def test_out_of_memory_names_what_can_still_be_lowered(store, tmp_path, monkeypatch, options, named, unnamed):
    monkeypatch.setattr(Worker, "accumulate", lambda self, batches: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(RaysftError, match="ran out of memory") as caught:
        run_here(store, tmp_path, **options)
    assert named in str(caught.value) and unnamed not in str(caught.value)


def phases(run):
    return [event["phase"] for event in read_jsonl(run / "metrics.jsonl") if event.get("took", -1) >= 0]


def test_each_phase_is_timed_and_the_check_is_made_once(compiler, store, tiny_model, tmp_path, train, capsys):
    train(store, tmp_path / "first", compile=True)
    assert phases(tmp_path / "first") == ["loading", "checking", "compiling", "saving"]
    assert re.search(r"checking \.\.\.\nchecking: [\d.]+ s\n", capsys.readouterr().err)
    train(store, tmp_path / "second", seed=3)
    assert phases(tmp_path / "second") == ["loading", "saving"]
    for at, other in enumerate(({"precision": "bf16"}, {"micro_batch": 2}, {"model": tiny_model}, {"lora_rank": 2})):
        train(store, tmp_path / str(at), **other)
        assert "checking" in phases(tmp_path / str(at))
    shutil.rmtree(files.cache_folder() / "checked")  # as on another machine
    train(store, tmp_path / "second", seed=3, steps=3)
    assert phases(tmp_path / "second")[2:] == ["loading", "resuming", "saving"]


def test_another_version_is_checked_again_and_a_dropped_path_is_remembered_only_by_its_run(
    store, tmp_path, train, monkeypatch, capsys
):
    with monkeypatch.context() as broken:
        broken.setattr(chunks, "_linear_loss", lambda *given: 1 / 0)
        train(store, tmp_path / "broken")
        train(store, tmp_path / "broken", steps=3)
    assert phases(tmp_path / "broken").count("checking") == 1 and capsys.readouterr().err.count("in chunks") == 2
    train(store, tmp_path / "mended")
    monkeypatch.setattr(checked, "_versions", lambda: {"torch": "3"})
    train(store, tmp_path / "newer")
    assert "checking" in phases(tmp_path / "mended") and "checking" in phases(tmp_path / "newer")
