"""A tiny random model of each family, written in the form in which that family is released."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

DENSE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
DENSE |= {"num_key_value_heads": 1, "head_dim": 16, "vocab_size": 512, "initializer_range": 0.1}
DENSE |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
TWO = {**DENSE, "num_hidden_layers": 2}
LOCAL = {**TWO, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
ROUTED = {**TWO, **EXPERTS, "n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
DELTA = {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")}
DELTA |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "layer_types": ["linear_attention", "full_attention"]}
PER_LAYER = {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 8}
EYE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = {**EYE, "image_size": 8, "patch_size": 4}
QWEN_EYE = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
QWEN_EYE |= {"patch_size": 2, "num_position_embeddings": 4}
LLAMA_EYE = {**PATCHES, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16, "shared_intermediate_size": 32}
NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 16}


class Family(NamedTuple):
    served_by: str
    settings: dict
    quantised: str | None = None
    float32: str | None = None
    """What the names hold of the tensors that are released in float32, among others in bfloat16."""
    unloaded: str | None = None
    """A tensor of the release that transformers does not load."""


def wrapped(text, vision, **others):
    return {"text_config": text, "vision_config": vision, **others}


FAMILIES = {
    "Llama 3": Family("LlamaForCausalLM", {**DENSE, "tie_word_embeddings": True}),
    "Llama 4": Family(
        "Llama4ForConditionalGeneration",
        wrapped({**TWO, "intermediate_size_mlp": 32, "num_local_experts": 2, "no_rope_layers": [1, 0]}, LLAMA_EYE),
    ),
    "Qwen2.5": Family("Qwen2ForCausalLM", DENSE),
    "Qwen3": Family("Qwen3ForCausalLM", DENSE),
    "Qwen3 MoE": Family("Qwen3MoeForCausalLM", {**DENSE, **EXPERTS, "num_experts": 4}),
    "Qwen3-Next": Family(
        "Qwen3NextForCausalLM", {**TWO, **EXPERTS, **DELTA, "num_experts": 4, "shared_expert_intermediate_size": 16}
    ),
    "Qwen3-VL": Family(
        "Qwen3VLForConditionalGeneration", wrapped(DENSE | SECTIONS, {**QWEN_EYE, "deepstack_visual_indexes": [0]})
    ),
    "Qwen3.5": Family(
        "Qwen3_5ForConditionalGeneration", wrapped(TWO | DELTA, QWEN_EYE), float32="A_log", unloaded="mtp.fc.weight"
    ),
    "Gemma 2": Family("Gemma2ForCausalLM", LOCAL),
    "Gemma 3": Family("Gemma3ForConditionalGeneration", wrapped(LOCAL, PATCHES, mm_tokens_per_image=4)),
    "Gemma 4": Family(
        "Gemma4ForConditionalGeneration",
        wrapped(
            {**LOCAL, **PER_LAYER, "global_head_dim": 16},
            {**EYE, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4, "patch_size": 2},
        ),
    ),
    "gpt-oss": Family("GptOssForCausalLM", {**LOCAL, "num_local_experts": 4, "num_experts_per_tok": 2}, "mxfp4"),
    "Mistral": Family("MistralForCausalLM", DENSE),
    "Mistral 3": Family(
        "Mistral3ForConditionalGeneration",
        wrapped({**DENSE, "model_type": "mistral"}, {**PATCHES, "model_type": "pixtral"}, tie_word_embeddings=False),
    ),
    "Mixtral": Family("MixtralForCausalLM", {**DENSE, "num_local_experts": 4}),
    "GLM-4": Family("Glm4ForCausalLM", DENSE),
    "GLM-4-MoE": Family(
        "Glm4MoeForCausalLM", ROUTED, float32="e_score_correction_bias", unloaded="model.layers.2.eh_proj.weight"
    ),
    "DeepSeek V3": Family(
        "DeepseekV3ForCausalLM", {**ROUTED, **LATENT, "num_key_value_heads": 2}, "fp8", "e_score_correction_bias"
    ),
    "Granite": Family("GraniteForCausalLM", {**DENSE, "logits_scaling": 3.0}),
    "Granite 4-H": Family(
        "GraniteMoeHybridForCausalLM", {**TWO, **MAMBA, "layer_types": ["mamba", "attention"], "num_local_experts": 4}
    ),
    "Nemotron-H": Family("NemotronHForCausalLM", {**TWO, **NEMOTRON, "layers_block_type": ["mamba", "attention"]}),
    "LFM2": Family("Lfm2ForCausalLM", {**TWO, "layer_types": ["conv", "full_attention"]}),
    "OLMo 3": Family("Olmo3ForCausalLM", LOCAL),
    "Phi-4-mini": Family("Phi3ForCausalLM", DENSE),
}
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def release(name, folder, tokenizer):
    """Write the family's model, with the files of this tokenizer, and give its folder."""
    family, folder = FAMILIES[name], Path(folder)
    kind = getattr(transformers, family.served_by)
    torch.manual_seed(0)
    kind(kind.config_class(**json.loads(json.dumps(family.settings)))).bfloat16().save_pretrained(folder)
    for file in Path(tokenizer).glob("*"):
        if "token" in file.name or "jinja" in file.name:
            (folder / file.name).write_bytes(file.read_bytes())
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    for key in [key for key in tensors if family.float32 and family.float32 in key]:
        tensors[key] = (8 if "bias" in key else 1) + torch.arange(1, 1 + len(tensors[key])) / 100
    if family.unloaded:
        tensors[family.unloaded] = torch.randn(4, 4).bfloat16()
    if family.quantised:
        config["quantization_config"] = {"mxfp4": _as_mxfp4, "fp8": _as_fp8}[family.quantised](tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": 0}')
    for file in PROCESSOR_FILES if "vision_config" in config else ():
        (folder / file).write_text(json.dumps({"of": file}))
    return str(folder)


def _as_mxfp4(tensors):
    """Each expert's matrix as blocks of 32 four-bit numbers, with a power of two for each block."""
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
    return {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}


def _as_fp8(tensors):
    """Each projection in eight bits, with a scale for each block of 16 x 16."""
    for key in [key for key in tensors if "proj" in key and key.endswith(".weight")]:
        tensors[f"{key}_scale_inv"] = torch.full([size // 16 for size in tensors[key].shape], 1 / 64)
        tensors[key] = (tensors[key] * 64).to(torch.float8_e4m3fn)
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [16, 16]}
