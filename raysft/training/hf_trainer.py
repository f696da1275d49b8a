"""`raysft.StoreTrainer`: a transformers Trainer that takes its batches and its loss from a store."""

import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import orjson
import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from raysft import files
from raysft.console import say
from raysft.errors import UsageError
from raysft.files import write_files
from raysft.formats.load_recipe import load_recipe
from raysft.loading.collate import Batch, Collator
from raysft.loading.mixing import MixBy
from raysft.modeling.anatomy import is_classifier, unwrapped
from raysft.modeling.backends import scoring_collator
from raysft.modeling.check.checking import checked_collator
from raysft.modeling.weights.pretrained import Pretrained
from raysft.modeling.weights.skeleton import add_token_embeddings
from raysft.recipe.training import LossOptions
from raysft.scoring.models import check_scorer, weights_identity
from raysft.scoring.packs import Scorer
from raysft.scoring.ranks import missing_parts, score_parts, shared_scores
from raysft.store.manifest import checksum, digest
from raysft.store.reader import Store, open_store
from raysft.store.score_files import UNNAMED_MODEL
from raysft.store.scores import Wanted
from raysft.store.served_tokenizer import tokenizer_files
from raysft.training.batches import Batches
from raysft.training.eval_sums import mean_figures, sum_figures
from raysft.training.model import turn_off_dropout
from raysft.training.objectives.group_loss import FIGURES, GroupLoss, choose_group_loss, wanted_scores
from raysft.training.objectives.loss import token_loss
from raysft.training.precision import precision_name
from raysft.training.saving.serving import generation_file

_POSITION_FILE = "raysft_state.json"


class _EpochBatches(Batches):
    """The training batches as Trainer needs them. It iterates once per epoch, and takes the length for a whole one."""

    def __len__(self) -> int:
        return self.plan.steps_per_epoch * self.accumulation

    def set_epoch(self, epoch: int) -> None:
        self.step = max(self.step, epoch * self.plan.steps_per_epoch)


class _EvenBatches(Batches):
    """These batches are never regrouped by length. So every rank has equally many, which sharded models need."""

    def by_step(self) -> Iterator[list[Batch]]:
        return ([batch] for batch in self)


class _SavePosition(TrainerCallback):
    """This callback adds the position in the data to each of Trainer's checkpoints."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches

    def on_save(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if args.should_save:
            path = os.path.join(args.output_dir, f"checkpoint-{state.global_step}", _POSITION_FILE)
            with open(path, "wb") as file:
                file.write(orjson.dumps(self._batches.plan.state(state.global_step)))


class StoreTrainer(Trainer):
    """A Trainer that takes `store=` in place of data sets and a collator. Its batch sizes count packs.

    It also takes the loss's keys of a recipe's `train:` block, such as `loss`, `beta` and `teacher`.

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
        loss_options = {key: options.pop(key) for key in LossOptions.model_fields if key in options}
        self._options = load_recipe(train=loss_options).train
        self._group_loss = choose_group_loss(self.store, self._options)
        self._baseline: torch.Tensor | float = 0.0
        self._unlogged_figures: list[torch.Tensor] = []
        if self.store.shards("eval"):
            options["eval_dataset"] = self.store  # Trainer allows evaluation only where it is given some data
        training_arguments = options.get("args")
        if not training_arguments and len(args) > 1:
            training_arguments = args[1]
        _refuse_shared_packs(training_arguments)

        super().__init__(*args, **options)
        if self.args.n_gpu > 1:
            raise UsageError(
                "StoreTrainer takes one GPU for each process. Start it with torchrun or accelerate launch."
            )
        self._add_token_rows()
        if self._group_loss:
            _check_model_fits_loss(self.model, self._group_loss)
            turn_off_dropout(self.model)
        self.loss_is_scaled_for_ga = True
        self.batches = self._make_batches(weights, mix_by)
        self.add_callback(_SavePosition(self.batches))

    def _add_token_rows(self) -> None:
        """Give the model embeddings for those of the store's added tokens that it has none for."""
        embeddings = unwrapped(self.model).get_input_embeddings().weight
        ids = [token for token in self.store.manifest.tokenizer.added_ids if token >= len(embeddings)]
        if not ids:
            return
        if not embeddings.requires_grad or self.optimizer is not None:
            raise UsageError(
                f"the model has no rows for the store's added tokens. Before making the adapter or the optimizer, "
                f"call model.resize_token_embeddings({max(ids) + 1}) and give LoraConfig trainable_token_indices={ids}."
            )
        add_token_embeddings(unwrapped(self.model), ids)

    def _make_batches(self, weights: Mapping[str, float] | None, mix_by: MixBy) -> _EpochBatches:
        micro_batch = self.args.per_device_train_batch_size
        global_batch = micro_batch * self.args.gradient_accumulation_steps * self.args.world_size
        collator = scoring_collator(self.model, Collator.for_store(self.store, micro_batch=micro_batch))
        with self.accelerator.autocast():
            return _EpochBatches(
                self.store,
                global_batch,
                model=self.model,
                collator=collator,
                micro_batch=micro_batch,
                seed=self.args.data_seed,
                weights=weights,
                mix_by=mix_by,
                device=self.args.device,
            )

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **options: Any) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        self.batches.step = 0
        if checkpoint:
            with open(os.path.join(str(checkpoint), _POSITION_FILE), "rb") as file:
                self.batches.load_state_dict(orjson.loads(file.read()), allow_changes=self.args.ignore_data_skip)
        self._attach_scores()
        return super().train(resume_from_checkpoint, *args, **options)

    def _attach_scores(self) -> None:
        """Give the batches the scores of the teacher or the reference, and compute those that are missing.

        Unless one is named, the reference is the model as it was given.
        """
        bf16 = self.args.bf16 or unwrapped(self.model).dtype == torch.bfloat16
        wanted = wanted_scores(self._group_loss, self._options, bf16)
        if self.batches.scores or not wanted:
            return

        reference_name = self._options.teacher or self._options.reference
        if reference_name:
            reference = Pretrained.find(reference_name)
            name = reference.name
            identity = weights_identity(reference, reference.weights_name())
        else:
            reference = None
            name = UNNAMED_MODEL
            identity = _weights_checksum(self.model)
        scores = shared_scores(self.store, name, identity, wanted, files.locate(self.args.output_dir))

        plan = self.batches.plan
        epochs = max(math.ceil(self.args.num_train_epochs), math.ceil(self.args.max_steps / plan.steps_per_epoch))
        missing = missing_parts(scores, plan, range(epochs * plan.steps_per_epoch))
        if missing:
            with self.accelerator.autocast():
                scorer = self._make_scorer(reference, wanted)
                list(score_parts(scores, scorer, missing, precision_name(bf16), self._tell))
        self.batches.scores = scores

    def _make_scorer(self, reference: Pretrained | None, wanted: Wanted) -> Scorer:
        if reference is None:
            return Scorer(self.store, self.model, self.batches.collator, wanted)
        check_scorer(self.store, reference)
        model = reference.load(unwrapped(self.model).dtype, self.args.device).requires_grad_(False)
        return Scorer(self.store, model, checked_collator(model, self.batches.collator), wanted)

    def _tell(self, text: str) -> None:
        if self.args.should_log:
            say(text)

    def get_train_dataloader(self) -> Batches:
        return self.batches

    def get_resumed_dataloader(self, dataloader: Batches, num_batches: int) -> Batches:
        return dataloader

    def num_examples(self, dataloader: Batches) -> int:
        return dataloader.plan.epoch_packs

    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: torch.device) -> None:
        """Count nothing, since each batch knows the weight of its whole step.

        Only this hook sees a step's batches together, so KTO's baseline is computed here.
        """
        if self._group_loss:
            with self.accelerator.autocast():
                self._baseline = self._group_loss.baseline(self.model, batch_samples)

    def compute_loss(self, model: Any, inputs: Batch, *args: Any, **options: Any) -> torch.Tensor:
        if self._group_loss is None:
            return token_loss(model, inputs, self._options.sft_weight) / inputs["num_items_in_batch"]
        figures = self._group_loss.figures(model, inputs, self._baseline)
        self._unlogged_figures.append(figures.detach())
        return figures[FIGURES.index("loss")].float()

    def log(self, logs: dict[str, float], *args: Any, **options: Any) -> None:
        """Add a group loss's accuracy and margin to what Trainer logs."""
        if "loss" in logs and self._unlogged_figures:
            per_step = torch.stack(self._unlogged_figures).mean(0) * self.batches.accumulation
            figures = dict(zip(FIGURES, self.accelerator.reduce(per_step, "mean").tolist(), strict=True))
            del figures["loss"]  # Trainer has its own
            logs.update(figures)
            self._unlogged_figures.clear()
        super().log(logs, *args, **options)

    def evaluate(self, *args: Any, metric_key_prefix: str = "eval", **options: Any) -> dict[str, float]:
        """Return the figures over all of the store's evaluation data."""
        self._attach_scores()
        loader = _EvenBatches(
            self.store,
            self.batches.micro_batch * self.args.world_size,
            side="eval",
            collator=self.batches.collator,
            device=self.args.device,
        )
        loader.scores = self.batches.scores
        with self.accelerator.autocast():
            sums = sum_figures(self.model, loader, self._group_loss, self._options.sft_weight)
        figures = mean_figures(self.accelerator.reduce(sums, "sum"), self._group_loss)
        metrics = {f"{metric_key_prefix}_{name}": figure for name, figure in figures.items()}
        self.log(metrics)
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def save_model(self, output_dir: str | None = None, *args: Any, **options: Any) -> None:
        """Save the store's tokenizer, template and stop tokens with the model."""
        super().save_model(output_dir, *args, **options)
        if self.args.should_save:
            contents = tokenizer_files(self.store) | generation_file(self.store, unwrapped(self.model))
            write_files(output_dir or self.args.output_dir, contents)


def _refuse_shared_packs(training_arguments: Any) -> None:
    """Raise if several ranks would share a forward pass. They would need the same packs, and each is dealt its own."""
    parallelism = getattr(training_arguments, "parallelism_config", None)
    above_one = [name for name in ("tp_size", "cp_size", "sp_size") if (getattr(parallelism, name, None) or 1) > 1]
    if above_one:
        raise UsageError(
            f"StoreTrainer gives each process its own packs, and parallelism_config has {' and '.join(above_one)} "
            "above 1. Use dp_shard_size or dp_replicate_size alone, or `raysft train --context-parallel`."
        )


def _check_model_fits_loss(model: Any, loss: GroupLoss) -> None:
    inner = unwrapped(model)
    if loss.name == "reward" and not (is_classifier(inner) and inner.num_labels == 1):
        raise UsageError("the reward loss needs AutoModelForSequenceClassification with num_labels=1. Load it so.")
    if loss.name != "reward" and is_classifier(inner):
        raise UsageError(f'the {loss.name} loss needs a causal language model. For this one, pass loss="reward".')


def _weights_checksum(model: Any) -> str:
    # A new adapter's first matrix is random, and has no effect while its second is zero.
    has_trained_adapter = any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
    checksums = []
    for name, parameter in model.named_parameters():
        if "lora_A" in name and not has_trained_adapter:
            continue
        as_bytes = parameter.detach().cpu().ravel().view(torch.uint8)
        checksums.append(checksum(as_bytes.numpy().data))
    if has_trained_adapter:
        checksums.append(digest([module.scaling for module in model.modules() if hasattr(module, "lora_B")]))
    return digest([checksums, unwrapped(model).config.to_json_string()])
