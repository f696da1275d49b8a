"""This module defines the recipe's `train:` block."""

import math
import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, field_validator

from raysft.recipe.section import Section

DEFAULT_GLOBAL_BATCH = 8
_WORKERS = r"^([0-9]+)(?::([0-9]+))?$"


class WorkerRange(NamedTuple):
    fewest: int
    most: int


class LossOptions(Section):
    loss: Literal["sft", "distill", "dpo", "dpo_norm", "ipo", "simpo", "reward", "kto"] | None = None
    """Train with this loss. The default is `sft`, `dpo` or `kto`, whichever fits the store's objective."""
    beta: float = Field(0.1, gt=0)
    """This scales the log-probabilities in a preference loss. More keeps the model closer to the reference."""
    reference: str | None = None
    """`dpo`, `dpo_norm`, `ipo` and `kto` compare with this model. The default is the one that the run starts from."""
    sft_weight: float = Field(0.0, ge=0)
    """Add an SFT loss with this weight, on each group's best answers or beside `distill`."""
    teacher: str | None = None
    """`distill` learns from this model. Naming a teacher makes `distill` the loss."""
    top_k: int = Field(32, ge=1)
    """Keep this many of the teacher's likeliest tokens for each target. All the others share one bucket."""
    simpo_gamma: float = Field(0.5, ge=0)
    """`simpo` asks for this margin."""
    desirable_weight: float = Field(1.0, ge=0)
    """In `kto`, a good answer has this weight."""
    undesirable_weight: float = Field(1.0, ge=0)
    """In `kto`, a bad answer has this weight."""


class TrainOptions(LossOptions):
    out: str | None = None
    """Write the run to this folder, local or remote."""
    model: str | None = None
    """Start from this model. The default is the one that the store was prepared for."""
    workers: Annotated[int, Field(ge=1)] | Annotated[str, Field(pattern=_WORKERS)] | None = None
    """Use this many processes, or a range `MIN:MAX` that follows the cluster. The default is one per GPU, or one."""
    device: Literal["auto", "gpu", "cpu"] = "auto"
    """`auto` takes GPUs where the cluster has any, or can start any."""

    steps: int | None = Field(None, ge=1)
    """Train for this many optimizer steps in all. It overrides `epochs`."""
    epochs: float = Field(1.0, gt=0)
    """Train for this many epochs, unless `steps` is given."""
    global_batch: int | None = Field(None, ge=1)
    """A step has this many packs in all. The default is the checkpoint's, or 8 rounded up to suit the workers."""
    worker_packs: int | None = Field(None, ge=1)
    """Each worker gets this many packs in a step, unless `global_batch` is given."""
    worker_samples: int | None = Field(None, ge=1)
    """Each worker gets about this many samples or groups in a step, rounded to whole packs by the store's mean."""
    micro_batch: int = Field(1, ge=1)
    """A forward pass takes this many packs. Gradients accumulate over the rest of a worker's share."""
    uneven: bool = False
    """Allow a global batch that the workers do not divide. The gaps get weightless padding, which idles a worker."""
    seed: int | None = Field(None, ge=0, lt=2**63)
    """This seed decides the order of packs, new weights and dropout. The default is the store's seed."""
    weights: dict[str, Annotated[float, Field(ge=0)]] = Field(default_factory=dict)
    """Mix the sources, by name, with these weights in place of the store's. 0 leaves a source out."""
    mix_by: Literal["packs", "tokens"] = "packs"
    """Choose whether the weights are shares of packs or of trained tokens."""

    learning_rate: float | None = Field(None, gt=0)
    """Set AdamW's peak rate. The default is 2e-5 for `sft`, `distill` and `reward`, else 1e-6, times 10 with LoRA."""
    warmup: float = Field(0.03, ge=0, le=1)
    """The learning rate rises over this share of the steps."""
    warmup_steps: int | None = Field(None, ge=0)
    """The learning rate rises over this many steps. It overrides `warmup`."""
    decay: Literal["cosine", "linear", "none"] = "cosine"
    """After the warmup, the learning rate falls to `final_rate` along this curve."""
    final_rate: float = Field(0.1, ge=0, le=1)
    """The learning rate of the last step is this share of the peak."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW applies this weight decay to matrices. Norms and biases have none."""
    clip: float = Field(1.0, ge=0)
    """Clip gradients to this norm. 0 turns clipping off."""
    lora_rank: int = Field(0, ge=0)
    """Train a LoRA adapter of this rank, and the rows of added tokens. 0 trains the whole model."""
    lora_alpha: int | None = Field(None, ge=1)
    """Set LoRA's alpha. The default is twice the rank."""
    lora_targets: list[str] = Field(default_factory=list)
    """LoRA adapts these modules. The default is the language model's matrices, but not its routers or output."""
    lora_dropout: float = Field(0.0, ge=0, lt=1)
    """Apply this dropout to an adapter's input. With any dropout, the experts of a mixture get no adapter."""
    router_loss: float = Field(0.0, ge=0)
    """For a mixture of experts, add the load-balancing loss with this coefficient. 0 leaves it out."""

    vision: Literal["none", "projector", "all"] = "projector"
    """With images, choose what is trained beside the language model. With LoRA, `all` adapts the vision tower."""

    context_parallel: int = Field(1, ge=1)
    """This many workers share each pack, and each holds its part of the activations."""
    strategy: Literal["ddp", "fsdp"] = "ddp"
    """`fsdp` shards weights, gradients and optimizer over the workers, with FSDP2."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """`bf16` computes in bfloat16 and keeps trained weights in float32. `auto` picks it on GPUs that have it."""
    attention: str = Field("auto", pattern=r"^(auto|padded|eager|sdpa|flex_attention|varlen|.*flash.*)$")
    """Use varlen, flex_attention, flash_attention_2, sdpa or eager. `padded` does not pack; `auto` is the fastest."""
    compile: Literal["auto"] | bool = "auto"
    """Compile the model's blocks and the loss with `torch.compile`. `auto` does so on GPUs."""
    gradient_checkpointing: bool = False
    """Compute activations again in the backward pass, to save memory."""

    log_every: int = Field(10, ge=1)
    """Print a line on the terminal after this many steps. TensorBoard and metrics.jsonl get every step."""
    report_to: list[Literal["wandb", "mlflow"]] = Field(default_factory=list)
    """Also send every metric to these trackers. Each needs the extra of the same name installed."""
    peak_tflops: float | None = Field(None, gt=0)
    """MFU is measured against this dense TFLOP/s per device. The default is the maker's figure, for known GPUs."""
    eval_every: int = Field(500, ge=0)
    """Evaluate after this many steps, and at the start and the end. 0 turns all evaluation off."""
    checkpoint_every: int = Field(500, ge=0)
    """Write a checkpoint after this many steps, every 15 minutes, and at the end. 0 turns these off."""
    keep_checkpoints: int = Field(2, ge=1)
    """Keep this many of the newest checkpoints."""
    max_failures: int = Field(3, ge=0)
    """Restart after up to this many failures since the last checkpoint. Losing a node is not a failure."""
    allow_changes: bool = False
    """Resume even if the store, seed, weights or global batch changed. The run keeps its step in the new order."""

    @field_validator("workers", mode="before")
    @classmethod
    def _check_workers(cls, workers: Any) -> int | str | None:
        if workers is None:
            return None
        match = re.fullmatch(_WORKERS, str(workers).replace(" ", "").removesuffix(".0"))
        if match is None or int(match[1]) < 1:
            raise ValueError("should be a number from 1 up, such as 4, or a range of such numbers, such as 2:8")
        fewest = int(match[1])
        most = int(match[2] or fewest)
        if fewest > most:
            raise ValueError("should be MIN:MAX, with the smaller number first")
        return fewest if fewest == most else f"{fewest}:{most}"

    @property
    def worker_range(self) -> WorkerRange | None:
        if self.workers is None:
            return None
        fewest, _, most = str(self.workers).partition(":")
        return WorkerRange(int(fewest), int(most or fewest))

    @property
    def fewest_workers(self) -> int:
        return self.worker_range.fewest if self.worker_range else self.context_parallel

    @property
    def pads_steps(self) -> bool:
        """Return whether the workers need not divide the global batch. The sizes in a range seldom all divide it."""
        return self.uneven or isinstance(self.workers, str)

    def run_steps(self, steps_per_epoch: int) -> int:
        return self.steps or max(1, math.ceil(round(self.epochs * steps_per_epoch, 6)))

    def step_packs(self, workers: int, samples_per_pack: float) -> int:
        """Return the global batch of a new run. It suits the largest count in `self.workers`, or else `workers`."""
        if self.global_batch:
            return self.global_batch
        if self.worker_range:
            workers = self.worker_range.most
        packs_per_pass = max(1, workers // self.context_parallel) * self.micro_batch
        packs_per_worker: float | None = self.worker_packs
        if self.worker_samples:
            packs_per_worker = self.worker_samples / samples_per_pack
        if packs_per_worker:
            passes = max(1, round(packs_per_worker * self.context_parallel / self.micro_batch))
        else:
            passes = math.ceil(DEFAULT_GLOBAL_BATCH / packs_per_pass)
        return passes * packs_per_pass
