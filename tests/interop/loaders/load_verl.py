"""verl's config, data set, collator and loss, and the files that it saves beside a model's weights."""

import shlex

import torch
from exchange import answer, new_folder, sequences
from hydra import compose, initialize_config_module
from transformers import AutoModelForCausalLM
from verl.trainer.sft_trainer import SFTTensorCollator, create_sft_dataset
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.utils.losses import sft_loss


def loss_of(batch, model, pad_mode):
    """With the keys that verl's FSDP engine adds, and its log-probability of the token that follows each."""
    data = tensordict_utils.get_tensordict(batch, {"pad_mode": pad_mode})
    tensordict_utils.assign_non_tensor(data, batch_num_tokens=data["loss_mask"].sum().item(), dp_size=1)
    ids = batch["input_ids"].values()
    positions = batch["position_ids"].values()
    logits = model(ids[None], position_ids=positions[None], use_cache=False).logits[0]
    logprobs = logits.log_softmax(-1).gather(1, ids.roll(-1)[:, None])[:, 0]
    nested = torch.nested.nested_tensor_from_jagged(logprobs, batch["input_ids"].offsets())
    return sft_loss(None, {"log_probs": nested}, data)[0].item()


@torch.no_grad()
def load(lines, model):
    with initialize_config_module("verl.trainer.config", version_base=None):
        overrides = [f"model.path={model}", "+model.override_config.attn_implementation=sdpa"]
        config = compose("sft_trainer_engine", overrides + shlex.split(lines.replace("\\\n", "")))
    data = config.data
    model_config = omega_conf_to_dataclass(config.model)
    model = model_config.local_path
    loaded_data = {"model": model, "saved": new_folder()}
    # Its checkpoint manager saves these three. That needs a model under FSDP, and so a GPU.
    for part in (model_config.hf_config, model_config.generation_config, model_config.get_processor()):
        part.save_pretrained(loaded_data["saved"])
    for side, folder in (("train", data.train_files), ("eval", data.val_files)):
        if folder:
            dataset = create_sft_dataset(folder, data, None, None, max_samples=data.train_max_samples)
            batch = SFTTensorCollator(data.pad_mode)([dataset[index] for index in range(len(dataset))])
            ids = batch["input_ids"].values()
            mask = batch["loss_mask"].values()
            loaded_data[side] = sequences(ids, ids.roll(-1), mask.roll(-1), batch["input_ids"].offsets()[:-1].tolist())
            if side == "train":
                loaded_data["loss"] = loss_of(batch, AutoModelForCausalLM.from_pretrained(model), data.pad_mode)
    return loaded_data


if __name__ == "__main__":
    answer(load)
