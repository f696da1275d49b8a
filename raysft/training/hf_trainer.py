"""A transformers Trainer that takes its batches and its loss from a store."""

import os
from collections.abc import Mapping
from typing import Any

import orjson
import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from raysft.errors import UsageError
from raysft.loading.batches import Batches
from raysft.loading.collate import Batch
from raysft.loading.forward import unwrapped
from raysft.loading.head import summed_loss
from raysft.loading.mixing import MixBy
from raysft.store.reader import Store, open_store
from raysft.training.loss import loss
from raysft.training.model import add_rows
from raysft.training.serving import generation_file, tokenizer_files, write_files

_STATE = "raysft_state.json"


class _Epochs(Batches):
    """Trainer iterates once per epoch, and takes the length for that of a whole one."""

    def __len__(self) -> int:
        return self.plan.steps_per_epoch * self.accumulation

    def set_epoch(self, epoch: int) -> None:
        self.step = max(self.step, epoch * self.plan.steps_per_epoch)


class _SavePosition(TrainerCallback):
    def __init__(self, batches: Batches) -> None:
        self._batches = batches

    def on_save(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if args.should_save:
            with open(os.path.join(args.output_dir, f"checkpoint-{state.global_step}", _STATE), "wb") as file:
                file.write(orjson.dumps(self._batches.plan.state(state.global_step)))


class StoreTrainer(Trainer):
    """Give it `store=` in place of data sets and a collator. Batch sizes in `TrainingArguments` count packs.

    Example:
        raysft.StoreTrainer(model, TrainingArguments("run", per_device_train_batch_size=2), store="store").train()
    """

    def __init__(
        self,
        *args: Any,
        store: Store | str | os.PathLike[str],
        weights: Mapping[str, float] | None = None,
        mix_by: MixBy = "packs",
        **options: Any,
    ) -> None:
        self.store = store if isinstance(store, Store) else open_store(store)
        if self.store.shards("eval"):
            options["eval_dataset"] = self.store  # Trainer allows evaluation only where it is given some data
        super().__init__(*args, **options)
        given = self.args
        if given.n_gpu > 1:
            raise UsageError(
                "StoreTrainer takes one GPU for each process. Start it with torchrun or accelerate launch."
            )
        self._add_tokens()
        self.loss_is_scaled_for_ga = True
        micro = given.per_device_train_batch_size
        size = micro * given.gradient_accumulation_steps * given.world_size
        mix: dict[str, Any] = {"seed": given.data_seed, "weights": weights, "mix_by": mix_by}
        with self.accelerator.autocast():
            self.batches = _Epochs(self.store, size, model=self.model, micro_batch=micro, device=given.device, **mix)
        self.add_callback(_SavePosition(self.batches))

    def _add_tokens(self) -> None:
        """Give the model rows for those of the store's added tokens that it has none for."""
        embeddings = unwrapped(self.model).get_input_embeddings().weight
        if not (ids := [token for token in self.store.manifest.tokenizer.added_ids if token >= len(embeddings)]):
            return
        if not embeddings.requires_grad or self.optimizer is not None:
            raise UsageError(
                f"the model has no rows for the store's added tokens. Before making the adapter or the optimizer, "
                f"call model.resize_token_embeddings({max(ids) + 1}) and give LoraConfig trainable_token_indices={ids}."
            )
        add_rows(unwrapped(self.model), ids)

    def save_model(self, output_dir: str | None = None, *args: Any, **options: Any) -> None:
        """Save the store's tokenizer, template and stop tokens with the model."""
        super().save_model(output_dir, *args, **options)
        if self.args.should_save:
            contents = tokenizer_files(self.store) | generation_file(self.store, unwrapped(self.model))
            write_files(output_dir or self.args.output_dir, contents)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **options: Any) -> Any:
        folder = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        self.batches.step = 0
        if folder:
            with open(os.path.join(str(folder), _STATE), "rb") as file:
                self.batches.load_state_dict(orjson.loads(file.read()), allow_changes=self.args.ignore_data_skip)
        return super().train(resume_from_checkpoint, *args, **options)

    def get_train_dataloader(self) -> Batches:
        return self.batches

    def get_resumed_dataloader(self, dataloader: Batches, num_batches: int) -> Batches:
        return dataloader

    def num_examples(self, dataloader: Batches) -> int:
        return dataloader.plan.epoch_packs

    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: torch.device) -> None:
        """Each batch knows the weight of its whole step."""

    def compute_loss(self, model: Any, inputs: Batch, *args: Any, **options: Any) -> torch.Tensor:
        return loss(model, inputs)

    def evaluate(self, *args: Any, metric_key_prefix: str = "eval", **options: Any) -> dict[str, float]:
        """The weighted mean loss over every token of the store's evaluation side."""
        micro, total = self.batches.micro_batch, torch.zeros(2, dtype=torch.float64, device=self.args.device)
        shape: dict[str, Any] = {"collator": self.batches.collator, "device": self.args.device}
        self.model.eval()
        for batch in Batches(self.store, micro * self.args.world_size, side="eval", **shape):
            with torch.no_grad(), self.accelerator.autocast():
                total += torch.stack([summed_loss(self.model, batch), batch["target_weights"].sum()])
        summed, weight = self.accelerator.reduce(total, "sum").tolist()
        metrics = {f"{metric_key_prefix}_loss": summed / weight}
        self.log(metrics)
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics
