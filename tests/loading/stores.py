"""Stores and tiny models for the loading and training tests, made without Ray."""

from pathlib import Path

import numpy as np

from raysft.packing.packs import plan_packs
from raysft.packing.runs import lay_out
from raysft.samples.columns import SampleColumns
from raysft.store.manifest import Manifest, Shard, SourceInfo, TokenizerInfo, digest, totals, write_manifest
from raysft.store.reader import Store, open_store
from raysft.store.shards import to_table
from raysft.store.writer import write_shard, write_tokenizer
from raysft.types import Sample

VOCABULARY = 300


def random_samples(count, seed=0, longest=40, source="chats.jsonl", weights=(1.0,), fields=False):
    """Return unrelated samples with trained ends. A token mostly follows from the one before, so a model can learn."""
    random = np.random.default_rng(seed)
    samples = []
    for line in range(1, count + 1):
        length = int(random.integers(4, longest + 1))
        ids = (3 + (random.integers(40) + np.cumsum(random.choice([1, 1, 1, 2], length))) % 40).astype(np.int32)
        target = (int(random.integers(1, length)), length, float(random.choice(weights)))
        samples.append(Sample(ids, [target], source, line, {"reward": line / 4} if fields else None))
    return samples


def tree_samples(records, seed=0, weights=(1.0,), turn=6):
    """Return the paths of random trees. Branches often begin alike, and some paths end inside others."""
    random = np.random.default_rng(seed)
    samples = []
    for line in range(1, records + 1):
        paths = [random.integers(3, VOCABULARY, random.integers(1, turn))]
        for _ in range(random.integers(1, 7)):
            above = paths[random.integers(len(paths))]
            paths.append(np.concatenate([above, random.integers(3, 6, random.integers(1, turn))]))
            target = (len(above), len(paths[-1]), float(random.choice(weights)))
            samples.append(Sample(paths[-1].astype(np.int32), [target], "trees.jsonl", line))
    return samples


def table_of(samples, *options, **keys):
    """Pack samples into a table. The options are those of `plan_packs`."""
    columns = SampleColumns.of(samples)
    return to_table(lay_out(columns, plan_packs(columns, *options, **keys)))


def write_store(
    folder, train, held_out=None, *, model=None, length=64, layout="flat", group=4, per_shard=10, added=(), **recipe
):
    """`train` and `held_out` map a source's name, or its SourceInfo, to samples. The tokenizer is that of `model`."""
    folder = str(folder)
    shards = []
    sources = []
    all_samples = []
    for side, by_source in (("train", train), ("eval", held_out or {})):
        for source, samples in by_source.items():
            sources.append(source if isinstance(source, SourceInfo) else SourceInfo(source))
            packs = table_of(samples, length, layout, ordered=not sources[-1].shuffle)
            parts = [packs.slice(start, per_shard) for start in range(0, len(packs), per_shard)]
            shards += [write_shard(folder, part, sources[-1].name, side, group) for part in parts]
            all_samples += samples
    tokenizer_paths = (
        [path for path in Path(model).iterdir() if "token" in path.name or "jinja" in path.name] if model else []
    )
    tokenizer_folder, files = write_tokenizer(folder, {path.name: path.read_bytes() for path in tokenizer_paths})
    manifest = Manifest(
        fingerprint=digest([shard.checksum for shard in shards]),
        recipe={"model": model, "seed": 0, "layout": layout, "max_length": length, **recipe},
        tokenizer=TokenizerInfo(tokenizer_folder, files, 512 + len(added), 0, [2], list(added)),
        sources=sources,
        shards=shards,
        group_packs=group,
        counts=totals(shards),
        weighted=any(weight != 1 for sample in all_samples for _, _, weight in sample.targets),
        fields=sorted({name for sample in all_samples for name in sample.fields or ()}),
    )
    write_manifest(folder, manifest)
    return open_store(folder)


def paper_store(shards, group=64, weights=None, unshuffled=(), trained=None):
    """Return a store that is only a manifest. `shards` maps each source to the packs in each of its shards."""
    listed = [
        Shard(
            f"{name}-{number}",
            name,
            "train",
            1,
            1,
            "",
            packs,
            packs,
            packs * 100,
            packs * (trained or {}).get(name, 50),
        )
        for name, sizes in shards.items()
        for number, packs in enumerate(sizes)
    ]
    sources = [SourceInfo(name, (weights or {}).get(name), name not in unshuffled) for name in shards]
    recipe = {"seed": 0, "layout": "flat", "max_length": 100}
    return Store("nowhere", Manifest("paper", recipe, TokenizerInfo("", {}, 1, 0, [], []), sources, listed, group, {}))


def tiny(kind, attention="sdpa", vocabulary=VOCABULARY, **changes):
    """Return a two-layer model with random weights that are large enough for attention to matter."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    grouped = {**sizes, "num_key_value_heads": 1, "head_dim": 16}
    mixed = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
    linear = {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
    mamba = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16, "shared_intermediate_size": 48}
    options = {
        "llama": grouped,
        "qwen3": grouped,
        "mistral": {**grouped, "sliding_window": 5},
        "gemma3_text": {**grouped, **mixed},
        "lfm2": {**sizes, "num_key_value_heads": 1, "layer_types": ["conv", "full_attention"]},
        "granite": {**grouped, "logits_scaling": 3.0},
        "cohere": {**grouped, "logit_scale": 0.3},
        "phi": sizes,
        "phi3": {**sizes, "max_position_embeddings": 512},
        "qwen3_moe": {**grouped, "moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2},
        "llama4_text": {**grouped, "intermediate_size_mlp": 48, "num_local_experts": 2, "no_rope_layers": [1, 0]},
        "qwen3_5_text": {**grouped, "layer_types": ["linear_attention", "full_attention"], **linear},
        "granitemoehybrid": {**sizes, "layer_types": ["mamba", "attention"], **mamba},
        "mamba": {"hidden_size": 32, "num_hidden_layers": 2},
        "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 2},
        "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2},
    }[kind]
    ids = {"vocab_size": vocabulary, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **{**ids, "initializer_range": 0.15, **options, **changes})
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def slow_loss(model, samples):
    """Return the loss as it is defined: the weighted mean over the targets, with each sample run alone."""
    import torch

    total = weight = 0.0
    for sample in samples:
        ids = torch.tensor(sample.ids, dtype=torch.int64)
        weights = torch.tensor(sample.weights())
        logits = model(input_ids=ids[None]).logits[0]
        total = total + (torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none") * weights[1:]).sum()
        weight += float(weights.sum())
    return total / weight


def gradient(model, losses):
    """Return the summed loss, and its gradient as one vector."""
    import torch

    model.zero_grad()
    total = 0.0
    for loss in losses:
        loss.backward()
        total += loss.item()
    return total, torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])


def assert_same(actual, expected, tolerance=1e-5):
    """Compare two results of `gradient`."""
    assert abs(actual[0] - expected[0]) / expected[0] < tolerance
    assert (actual[1] - expected[1]).norm() / expected[1].norm() < tolerance
