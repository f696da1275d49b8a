"""The recipe's `train:` block."""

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
    """By default `sft`, `dpo` or `kto`, whichever fits the store's objective."""
    beta: float = Field(0.1, gt=0)
    """The scale of log-probabilities in a preference loss. More keeps the model closer to the reference."""
    reference: str | None = None
    """The model that `dpo`, `dpo_norm`, `ipo` and `kto` compare with. By default the one that the run starts from."""
    sft_weight: float = Field(0.0, ge=0)
    """The weight of an added SFT loss on each group's best answers, or beside `distill`."""
    teacher: str | None = None
    """The model that `distill` learns from. Naming one makes that the loss."""
    top_k: int = Field(32, ge=1)
    """How many of the teacher's likeliest tokens are kept for each target. All the others share one bucket."""
    simpo_gamma: float = Field(0.5, ge=0)
    """The margin that `simpo` asks for."""
    desirable_weight: float = Field(1.0, ge=0)
    """The weight of a good answer in `kto`."""
    undesirable_weight: float = Field(1.0, ge=0)
    """The weight of a bad answer in `kto`."""


class TrainOptions(LossOptions):
    out: str | None = None
    """The run's folder, local or remote."""
    model: str | None = None
    """The model to start from. By default the one that the store was prepared for."""
    workers: Annotated[int, Field(ge=1)] | Annotated[str, Field(pattern=_WORKERS)] | None = None
    """The number of processes, or a range `MIN:MAX` that follows the cluster. By default one for each GPU, else one."""
    device: Literal["auto", "gpu", "cpu"] = "auto"
    """`auto` takes GPUs where the cluster has any, or can start any."""

    steps: int | None = Field(None, ge=1)
    """The optimizer steps of the whole run. It overrides `epochs`."""
    epochs: float = Field(1.0, gt=0)
    """The length of the run, where `steps` is not given."""
    global_batch: int | None = Field(None, ge=1)
    """The packs of one step, over all workers. By default the checkpoint's, else 8 rounded up to suit the workers."""
    worker_packs: int | None = Field(None, ge=1)
    """The packs of one step for each worker, where `global_batch` is not given."""
    worker_samples: int | None = Field(None, ge=1)
    """The same as a number of samples or groups, which is rounded to whole packs by the store's mean."""
    micro_batch: int = Field(1, ge=1)
    """The packs of one forward pass. Gradients accumulate over the rest of a worker's share."""
    uneven: bool = False
    """Allow a global batch that the workers do not divide. The gaps get weightless padding, which idles a worker."""
    seed: int | None = Field(None, ge=0, lt=2**63)
    """Seeds the order of packs, new weights and dropout. By default the store's seed."""
    weights: dict[str, Annotated[float, Field(ge=0)]] = Field(default_factory=dict)
    """Weights by source name, in place of those in the store. 0 leaves a source out."""
    mix_by: Literal["packs", "tokens"] = "packs"
    """Whether weights are shares of packs or of trained tokens."""

    learning_rate: float | None = Field(None, gt=0)
    """AdamW's peak rate. By default 2e-5 for `sft`, `distill` and `reward`, else 1e-6, and ten times that with LoRA."""
    warmup: float = Field(0.03, ge=0, le=1)
    """The share of the steps over which the rate rises."""
    warmup_steps: int | None = Field(None, ge=0)
    """The number of steps over which the rate rises. It overrides `warmup`."""
    decay: Literal["cosine", "linear", "none"] = "cosine"
    """How the rate then falls to `final_rate`."""
    final_rate: float = Field(0.1, ge=0, le=1)
    """The last step's rate, as a share of the peak."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's decay of matrices. Norms and biases have none."""
    clip: float = Field(1.0, ge=0)
    """The largest gradient norm. 0 turns clipping off."""
    lora_rank: int = Field(0, ge=0)
    """Train a LoRA adapter of this rank, and the rows of added tokens. 0 trains the whole model."""
    lora_alpha: int | None = Field(None, ge=1)
    """LoRA's scale. By default twice the rank."""
    lora_targets: list[str] = Field(default_factory=list)
    """The modules that LoRA adapts. By default the language model's matrices, but not its routers or output."""
    lora_dropout: float = Field(0.0, ge=0, lt=1)
    """The dropout on an adapter's input. With any, a mixture's experts get no adapter."""
    router_loss: float = Field(0.0, ge=0)
    """For a mixture of experts, the coefficient of its load-balancing loss. 0 leaves that out."""

    vision: Literal["none", "projector", "all"] = "projector"
    """On a store with images, what learns beside the language model. With LoRA, `all` adapts the vision tower."""

    context_parallel: int = Field(1, ge=1)
    """The workers that share each pack. Each holds that part of a pass's activations."""
    strategy: Literal["ddp", "fsdp"] = "ddp"
    """`fsdp` shards weights, gradients and optimizer over the workers, with FSDP2."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """`bf16` computes in bfloat16 and keeps trained weights in float32. `auto` picks it on GPUs that have it."""
    attention: str = Field("auto", pattern=r"^(auto|padded|eager|sdpa|flex_attention|varlen|.*flash.*)$")
    """varlen, flex_attention, flash_attention_2, sdpa or eager; `padded` for no packing; `auto` for the fastest."""
    compile: Literal["auto"] | bool = "auto"
    """Compile the model's blocks and the loss with `torch.compile`. `auto` does so on GPUs."""
    gradient_checkpointing: bool = False
    """Compute activations again in the backward pass, to save memory."""

    log_every: int = Field(10, ge=1)
    """Steps between lines on the terminal. TensorBoard and metrics.jsonl get every step."""
    report_to: list[Literal["wandb", "mlflow"]] = Field(default_factory=list)
    """The trackers that get every figure too. Each needs the extra of its name."""
    peak_tflops: float | None = Field(None, gt=0)
    """A device's dense TFLOP/s, which MFU is a share of. By default the maker's figure, for the GPUs that are known."""
    eval_every: int = Field(500, ge=0)
    """Steps between evaluations, which also run at the start and the end. 0 turns them all off."""
    checkpoint_every: int = Field(500, ge=0)
    """Steps between checkpoints. One is also written every 15 minutes, and at the end. 0 turns these off."""
    keep_checkpoints: int = Field(2, ge=1)
    """How many of the newest checkpoints stay."""
    max_failures: int = Field(3, ge=0)
    """Restarts after a failure, counted since the last checkpoint. Losing a node is not a failure."""
    allow_changes: bool = False
    """Resume although the store, seed, weights or global batch changed: from the same step of the new order."""

    @field_validator("workers", mode="before")
    @classmethod
    def _number_or_range(cls, workers: Any) -> int | str | None:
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
        """Whether the workers need not divide the global batch. Those of a range seldom all do."""
        return self.uneven or isinstance(self.workers, str)

    def step_packs(self, workers: int, samples_per_pack: float) -> int:
        """The global batch of a new run. It suits the most workers that are named, or else this many."""
        if self.worker_range:
            workers = self.worker_range.most
        share = self.worker_samples / samples_per_pack if self.worker_samples else self.worker_packs
        unit = max(1, workers // self.context_parallel) * self.micro_batch
        share = share and share * self.context_parallel
        passes = max(1, round(share / self.micro_batch)) if share else -(-DEFAULT_GLOBAL_BATCH // unit)
        return self.global_batch or passes * unit
