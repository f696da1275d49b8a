"""Other trainers' configs as recipes."""

import json
from pathlib import Path

import pytest
import yaml

import raysft as package
from tests.support import chat, write_jsonl


def converted(raysft, kind, config):
    """Convert the config to `recipe.yaml`. Return that recipe, and what the command wrote to stderr."""
    Path("config.yaml").write_text(yaml.safe_dump(config))
    done = raysft("convert", kind, "config.yaml")
    Path("recipe.yaml").write_text(done.out)
    return yaml.safe_load(done.out), done.err


def test_an_axolotl_config_becomes_a_recipe_that_prepares(raysft, tiny_tokenizer):
    write_jsonl(Path("a.jsonl"), [{"talk": [{"who": "me", "said": "q"}, {"who": "it", "said": "a"}]}])
    data_set = {
        "path": "a.jsonl",
        "ds_type": "json",
        "split": "train",
        "type": "chat_template",
        "field_messages": "talk",
    }
    data_set |= {"message_property_mappings": {"role": "who", "content": "said"}, "train_on_eos": "turn"}
    data_set["roles"] = {"user": ["me"], "assistant": ["it"]}
    config = {
        "base_model": tiny_tokenizer,
        "datasets": [data_set],
        "sequence_len": 256,
        "adapter": "qlora",
        "lora_r": 32,
    }
    config |= {"micro_batch_size": 2, "gradient_accumulation_steps": 4, "optimizer": "adamw_8bit", "wandb_name": None}
    recipe, stderr = converted(raysft, "axolotl", config)
    assert recipe["train"] == {"decay": "cosine", "final_rate": 0, "worker_samples": 8, "lora_rank": 32}
    assert recipe["max_length"] == 256 and "unlike `adamw_8bit`" in stderr and "not quantized" in stderr
    assert "1 = 1 kept" in raysft("prepare", "--recipe", "recipe.yaml").out
    config["datasets"] = [
        {"path": "org/a", "name": "en", "split": "train_sft[:20%]", "type": "alpaca"},
        {"path": "org/b", "split": "train[:500]"},
        {"path": "org/c", "data_files": ["x.jsonl"], "ds_type": "json", "type": "completion", "field": "body"},
    ]
    assert converted(raysft, "axolotl", config)[0]["sources"] == [
        {"path": "org/a", "config": "en", "take": 0.2, "split": "train_sft"},
        {"path": "org/b", "take": 500},
        {"path": "hf://datasets/org/c/x.jsonl", "format": "text", "field_names": {"body": "text"}},
    ]
    assert "not an Axolotl config" in converted(raysft, "axolotl", {"dataset": "a"})[1]


def test_a_llama_factory_config_becomes_a_recipe_that_prepares(raysft, tiny_tokenizer):
    write_jsonl(Path("data/a.jsonl"), [{"ask": f"q{index}", "tell": "a"} for index in range(5)])
    dataset_info = {"mine": {"file_name": "a.jsonl", "columns": {"prompt": "ask", "response": "tell"}}}
    dataset_info["hub"] = {"hf_hub_url": "org/a", "subset": "en", "num_samples": 2, "tags": {"user_tag": "me"}}
    Path("data/dataset_info.json").write_text(json.dumps(dataset_info))
    config = {"model_name_or_path": tiny_tokenizer, "dataset": "mine", "max_samples": 3, "template": "llama3"}
    config |= {"cutoff_len": 128, "lora_target": "all", "mask_history": True, "plot_loss": True}
    recipe, stderr = converted(raysft, "llama-factory", config)
    defaults = {
        "learning_rate": 5e-5,
        "warmup": 0,
        "decay": "linear",
        "final_rate": 0,
        "worker_samples": 8,
        "epochs": 3,
    }
    assert (recipe["train"], recipe["train_on"]) == (defaults | {"lora_rank": 8}, "last")
    assert "is learnt: plot_loss." in stderr and "`llama3`" in stderr
    assert "mine: 5 read − 2 not_taken = 3 kept" in raysft("prepare", "--recipe", "recipe.yaml").out
    mixed = config | {"dataset": "mine, hub", "mix_strategy": "interleave_over", "interleave_probs": "0.7,0.3"}
    wanted = {"name": "hub", "path": "org/a", "config": "en", "take": 2, "role_names": {"me": "user"}, "weight": 0.3}
    assert converted(raysft, "llama-factory", mixed)[0]["sources"][1] == wanted
    assert "for other. Add one" in converted(raysft, "llama-factory", config | {"dataset": "other"})[1]


@pytest.mark.parametrize(
    "trainer, keys, wanted",
    [
        ("axolotl", {"rl": "dpo", "rl_beta": 0.3}, ("preference", {"loss": "dpo", "beta": 0.3})),
        ("axolotl", {"rl": "kto", "kto_desirable_weight": 2}, ("binary", {"loss": "kto", "desirable_weight": 2})),
        ("axolotl", {"reward_model": True}, ("preference", {"loss": "reward"})),
        (
            "axolotl",
            {"rl": "dpo", "trl": {"beta": 0.2}, "dpo_loss_type": ["ipo"]},
            ("preference", {"loss": "ipo", "beta": 0.2}),
        ),
        ("axolotl", {"rl": "simpo"}, ("preference", {"loss": "simpo", "sft_weight": 1})),
        ("llama-factory", {"stage": "dpo", "pref_ftx": 0.5}, ("preference", {"loss": "dpo", "sft_weight": 0.5})),
        ("llama-factory", {"stage": "dpo", "pref_loss": "simpo"}, ("preference", {"loss": "simpo"})),
        ("llama-factory", {"stage": "rm"}, ("preference", {"loss": "reward"})),
    ],
)
def test_a_config_for_preferences_keeps_its_loss(raysft, tiny_tokenizer, trainer, keys, wanted):
    write_jsonl(Path("data/a.jsonl"), [{"prompt": "Q", "won": "one", "lost": "two"}])
    described = {"file_name": "a.jsonl", "ranking": True, "columns": {"chosen": "won", "rejected": "lost"}}
    Path("data/dataset_info.json").write_text(json.dumps({"a": described}))
    config = {
        "axolotl": {"datasets": [{"path": "data/a.jsonl", "field_chosen": "won", "field_rejected": "lost"}]},
        "llama-factory": {"dataset": "a", "finetuning_type": "full"},
    }
    Path("config.yaml").write_text(yaml.safe_dump(config[trainer] | keys))
    done = raysft("convert", trainer, "config.yaml")
    recipe = yaml.safe_load(done.out)
    assert recipe["objective"] == wanted[0] and wanted[1].items() <= recipe["train"].items()
    assert "Left out" not in done.err
    Path("recipe.yaml").write_text(done.out)
    assert "train    2 sample" in raysft("prepare", "--recipe", "recipe.yaml", "--model", tiny_tokenizer).out


def smallest_config(trainer, **keys):
    write_jsonl(Path("data/a.jsonl"), [chat(f"question {index}", "a") for index in range(400)])
    Path("data/dataset_info.json").write_text(json.dumps({"a": {"file_name": "a.jsonl"}}))
    return {"axolotl": {"datasets": [{"path": "data/a.jsonl"}]}, "llama-factory": {"dataset": "a"}}[trainer] | keys


@pytest.mark.parametrize(
    "trainer, keys, named",
    [
        ("axolotl", {"rl": "grpo"}, "rl: grpo"),
        ("axolotl", {"process_reward_model": True}, "process_reward_model"),
        ("axolotl", {"lora_model_dir": "old"}, "lora_model_dir"),
        ("axolotl", {"rl": "dpo", "dpo_loss_type": ["hinge"]}, "dpo_loss_type: hinge"),
        ("axolotl", {"optimizer": "muon"}, "optimizer"),
        ("axolotl", {"val_set_size": 100}, "val_set_size"),
        ("axolotl", {"never_heard_of": 3}, "never_heard_of"),
        ("axolotl", {"special_tokens": {"pad_token": "a", "eos_token": "b"}}, "special_tokens.eos_token"),
        ("axolotl", {"datasets": [{"path": "org/a", "train_on_eos": "none"}]}, "datasets[0].train_on_eos"),
        ("llama-factory", {"stage": "dpo", "pref_loss": "orpo"}, "pref_loss: orpo"),
        ("llama-factory", {"finetuning_type": "freeze"}, "finetuning_type: freeze"),
        ("llama-factory", {"adapter_name_or_path": "old"}, "adapter_name_or_path"),
        ("llama-factory", {"lr_scheduler_type": "polynomial"}, "lr_scheduler_type: polynomial"),
    ],
)
def test_a_key_that_would_change_the_experiment_fails_the_conversion_by_name(raysft, trainer, keys, named):
    Path("config.yaml").write_text(yaml.safe_dump(smallest_config(trainer, **keys)))
    done = raysft("convert", trainer, "config.yaml")
    assert (done.status, done.out, done.err.count("\n  `")) == (2, "", 1) and f"`{named}`" in done.err


@pytest.mark.parametrize("length", [64, 2048])
def test_a_step_keeps_about_its_number_of_samples(raysft, tiny_tokenizer, length):
    keys = {
        "base_model": tiny_tokenizer,
        "sequence_len": length,
        "micro_batch_size": 2,
        "gradient_accumulation_steps": 4,
    }
    recipe, _ = converted(raysft, "axolotl", smallest_config("axolotl", **keys))
    store = package.prepare(recipe)
    options = package.load_recipe(recipe).train
    for workers in (1, 4):
        steps = store.counts["packs"] / options.step_packs(workers, store.samples_per_pack())
        assert steps == pytest.approx(400 / 8 / workers, rel=0.15)
    packed, _ = converted(raysft, "axolotl", smallest_config("axolotl", sample_packing=True, **keys))
    assert package.load_recipe(packed).train.step_packs(4, 99) == 32 and "pack_samples" not in packed


def test_keys_that_raysft_has_are_carried_over(raysft):
    keys = {"adapter": "lora", "lora_r": 4, "lora_dropout": 0.05, "warmup_steps": 7, "default_system_message": "Hi."}
    keys |= {"datasets": [{"path": "org/a", "split": "train[:90%]"}], "load_in_8bit": False}
    keys |= {"test_datasets": [{"path": "org/a", "split": "train[90%:]"}]}
    recipe, _ = converted(raysft, "axolotl", keys)
    assert (recipe["sources"], recipe["eval_fraction"]) == ([{"path": "org/a", "system": "Hi."}], 0.1)
    assert {"lora_dropout": 0.05, "warmup_steps": 7}.items() <= recipe["train"].items() and "eval" not in recipe
    local, _ = converted(
        raysft, "axolotl", smallest_config("axolotl", datasets=[{"path": "data", "data_files": "a.jsonl"}])
    )
    assert local["sources"] == [{"path": "data/a.jsonl"}]


def test_a_config_for_images_says_where_they_are_and_what_learns(raysft):
    pattern = r"model.language_model.layers.[\d]+.(mlp|cross_attn|self_attn).(up|q)_proj"
    keys = smallest_config("axolotl", processor_type="AutoProcessor", skip_prepare_dataset=True)
    whole, _ = converted(raysft, "axolotl", keys)
    adapted, _ = converted(raysft, "axolotl", keys | {"adapter": "lora", "lora_r": 4, "lora_target_modules": pattern})
    assert whole["sources"][0]["image_root"] == "." and whole["train"]["vision"] == "all"
    assert {"vision": "none", "lora_targets": ["up_proj", "q_proj"]}.items() <= adapted["train"].items()

    keys = smallest_config(
        "llama-factory", image_max_pixels=1000, video_max_pixels=9, freeze_multi_modal_projector=False
    )
    assert "images" not in converted(raysft, "llama-factory", keys)[0]
    Path("data/dataset_info.json").write_text(
        json.dumps({"a": {"file_name": "a.jsonl", "columns": {"images": "pics"}}})
    )
    recipe, _ = converted(raysft, "llama-factory", keys)
    assert {"image_root": "data", "field_names": {"pics": "images"}}.items() <= recipe["sources"][0].items()
    assert (recipe["images"], recipe["train"]["vision"]) == ({"max_pixels": 1000}, "projector")
