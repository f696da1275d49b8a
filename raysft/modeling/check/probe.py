"""A probe finds the faults of fast paths: on a full batch, a model must give what it gives for each sample alone.

The plain path is a padded batch of one sample, on eager or SDPA attention, uncompiled, and with all its logits held.
A fault is a clause that says how a fast path differs from that. Noise is how far the plain path's own result moves when
the embeddings change in their last bit. An error passes if it is within a tolerance plus twice that noise.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from raysft.loading.collate import Batch, Collator
from raysft.loading.device import to_device
from raysft.loading.slices import unsliced
from raysft.modeling.anatomy import blocks, is_classifier, unwrapped
from raysft.modeling.backends import attention_setting, set_attention
from raysft.modeling.check.pictures import image_samples
from raysft.modeling.check.samples import MadeUpSamples
from raysft.modeling.forward import STAND_IN_LOGITS, target_logits
from raysft.modeling.head import head_of, plain_loss, summed_loss
from raysft.modeling.logprobs import sample_targets
from raysft.modeling.sliced import all_targets, sum_over_slices
from raysft.packing.packs import flat_pack, pack_samples
from raysft.types import Pack, Sample


class _Tolerance(NamedTuple):
    """A relative error that passes, in float32 and in a narrower type."""

    float32: float
    narrower: float


_LEAK = _Tolerance(1e-4, 1e-2)
"""How far a sample's logits may move when the other samples of its batch change."""
_DRIFT = _Tolerance(1e-3, 1e-2)
"""How far its logits in a pack may lie from those that it gets alone."""
_GRADIENT = _Tolerance(1e-3, 3e-2)

_NOISE_TRIES = 3
_LOW_NOISE = 2e-2
"""Once the noise in the gradients' scale is below this, it is not measured again."""
_FAINT_GRADIENT = 1e-3
"""A weight's gradient that is below this share of the median one's is all rounding, as that of a key's bias is."""
_OFFSET_ROWS = 16


class _PlainGradients(NamedTuple):
    """What `Probe._gradients` gives for a short sample on the plain path."""

    gradients: list[Tensor]
    noise: Tensor
    """It has the shape that `_gradient_errors` gives."""


class Probe:
    """Each method that is named `*_fault` returns what is wrong with a fast path, or None.

    Make the probe while the model is on its plain back end. Its batches are as full as any of the store's.
    They open with a sample as long as the store's longest, and end with a short one.
    """

    def __init__(self, model: Any, collator: Collator) -> None:
        inner = unwrapped(model)
        self._model = model
        self._collator = collator
        self._plain_backend = attention_setting(inner.config).backend
        self._embeddings = inner.get_input_embeddings()
        self._device = self._embeddings.weight.device
        self._dtype = self._embeddings.weight.dtype
        if torch.is_autocast_enabled(self._device.type):
            self._dtype = torch.get_autocast_dtype(self._device.type)

        vocabulary_size = self._embeddings.weight.shape[0]
        if is_classifier(inner):
            vocabulary_size = min(vocabulary_size, STAND_IN_LOGITS, inner.config.get_text_config().hidden_size)
        self._samples = MadeUpSamples(inner, collator, vocabulary_size)
        self._short = self._samples.shorts[0]
        # Noise has a generator of its own, so that ranks make the same samples however often each has measured it.
        self._noise_generator = np.random.default_rng(1)

        short_alone = self._batch_of_one(self._short)
        self._short_logits = self._repeatable_logits(short_alone)
        with self._with_rounding_noise():
            self._logit_noise = _logit_errors(self._logits(short_alone), self._short_logits)

        self._plain_gradients: list[_PlainGradients] = []
        """Those of the first short samples. Where this stays empty, gradients are not checked."""
        # Reentrant checkpointing and inference mode allow no such gradient, and frozen models need none.
        with suppress(RuntimeError):
            if any(parameter.requires_grad for parameter in model.parameters()):
                self._plain_gradients.append(self._measure_plain_gradients(self._short))

    def head_fault(self) -> str | None:
        """Try the loss in chunks, if the model allows it at all."""
        if head_of(self._model, self._batch_of_one(self._short)) is None:
            return None
        return self._gradient_fault(self._batch_of_one)

    def forward_fault(self, collator: Collator) -> str | None:
        """Try the logits of two full batches, which have only the short sample in common."""
        other_long = self._samples.untrained_long()
        batch = self._full_batch(collator, self._samples.long, self._short)
        other_batch = self._full_batch(collator, other_long, self._short)
        # Llama 4 scales queries by their index in the row. In bfloat16 that can hide in the rounding noise.
        config = unwrapped(self._model).config.get_text_config()
        if getattr(config, "attn_temperature_tuning", False) and batch["input_ids"].shape[1] > config.floor_scale:
            return f"a sample's result depends on its place in the pack, in rows of over {config.floor_scale:,} tokens"

        short_targets = self._samples.targets
        logits = self._logits(batch)  # those of the long sample's targets, and then those of the short one's
        short_logits = logits[-short_targets:]
        other_short_logits = self._logits(other_batch)[-short_targets:]
        noise = self._logit_noise
        if self._exceeds(_logit_errors(short_logits, other_short_logits).mean(), _LEAK, noise.mean() / 2):
            return "one sample sees another"
        # These take medians, since rounding now and then sends a token to another expert.
        if self._exceeds(_logit_errors(short_logits, self._short_logits).median(), _DRIFT, noise.median()):
            return "a sample's result depends on its place in the pack, or on the lengths of the others"
        if self._long_logits is not None:
            errors = _logit_errors(logits[:-short_targets], self._long_logits)
            if self._exceeds(errors.median(), _DRIFT, 2 * noise.median()):
                return f"a sample of {len(self._samples.long.ids):,} tokens gets another result than it does alone"
        return None

    def backward_fault(self, collator: Collator) -> str | None:
        """Try the gradients of a full batch in which only a short sample is trained."""
        return self._gradient_fault(partial(self._full_batch, collator, self._samples.untrained_long()))

    def image_fault(self, collator: Collator) -> str | None:
        """Try samples with two images of one size, which therefore have the same token ids.

        Each sample must give what it gives alone through the model's own processor.
        """
        if collator.decoder is None:
            return None
        samples = image_samples(collator.decoder, self._samples.prefix, self._samples.shorts)
        packs = pack_samples(samples, sys.maxsize, "tree") if collator.trees else [flat_pack(samples)]
        batch = self._collate(collator, packs)
        targets = sample_targets(batch)
        logits = self._logits_by_row(batch).flatten(0, 1)[targets.slots]
        packed_samples = [sample for pack in packs for sample in pack.samples()]
        with self._on_plain_path():
            plain_logits = torch.cat([self._logits(self._batch_of_one(sample)) for sample in packed_samples])
        errors = _logit_errors(logits, plain_logits)
        for number in range(len(samples)):
            if self._exceeds(errors[targets.sample_numbers == number].median(), _DRIFT, 2 * self._logit_noise.median()):
                return "a sample with an image gets another result than it does alone"
        return None

    def _gradient_fault(self, batch_with: Callable[[Sample], Batch]) -> str | None:
        """Try the short samples in turn, each in the batch that `batch_with` makes of it, until one passes.

        Each weight is held to its own gradient, so that an error in one cannot hide among the others.
        """
        if not self._plain_gradients:
            return None
        for number, sample in enumerate(self._samples.shorts):
            if number == len(self._plain_gradients):
                self._plain_gradients.append(self._measure_plain_gradients(sample))
            plain = self._plain_gradients[number]
            batch = batch_with(sample)
            errors = _gradient_errors(self._gradients(summed_loss, batch), plain.gradients)
            is_wrong = ~(errors <= self._allowed_error(_GRADIENT, plain.noise))  # so NaN is wrong too
            if not sum_over_slices(is_wrong.sum(), batch.get("slicing")):
                return None
        worst = float(torch.where(is_wrong, errors, 0).max())
        return f"its loss or gradient is off by {worst:.1%}"

    def _allowed_error(self, tolerance: _Tolerance, noise: Tensor) -> Tensor:
        if self._dtype.itemsize < 4:
            return tolerance.narrower + 2 * noise
        return tolerance.float32 + 2 * noise

    def _exceeds(self, error: Tensor, tolerance: _Tolerance, noise: Tensor) -> bool:
        return not error <= self._allowed_error(tolerance, noise)  # so NaN exceeds every tolerance

    # What the plain path gives.

    def _repeatable_logits(self, batch: Batch) -> Tensor:
        """Put the model in training mode, unless it has dropout there. Return its logits in the mode that is left."""
        self._model.train()
        logits = self._logits(batch)
        if torch.equal(logits, self._logits(batch)):
            return logits
        self._model.eval()
        for block in blocks(unwrapped(self._model)):  # they may need their gradient checkpointing to fit
            block.training = True
        return self._logits(batch)

    @cached_property
    def _long_logits(self) -> Tensor | None:
        """The long sample's logits on the plain path. Eager attention may lack the memory that a fast path has."""
        with suppress(torch.OutOfMemoryError), self._on_plain_path():
            return self._logits(self._batch_of_one(self._samples.long))
        return None

    def _measure_plain_gradients(self, sample: Sample) -> _PlainGradients:
        with self._on_plain_path():
            gradients = self._gradients(plain_loss, self._batch_of_one(sample))
            # The least noise of some tries counts. Noise that is a token's change of expert would hide a real error.
            noise = torch.tensor(torch.inf)
            for _ in range(_NOISE_TRIES):
                with self._with_rounding_noise():
                    errors = _gradient_errors(self._gradients(plain_loss, self._batch_of_one(sample)), gradients)
                noise = errors.minimum(noise)
                _, scale_noise = noise
                if scale_noise.max() < _LOW_NOISE:
                    break
        return _PlainGradients(gradients, noise)

    @contextmanager
    def _on_plain_path(self) -> Iterator[None]:
        inner = unwrapped(self._model)
        setting = attention_setting(inner.config)
        set_attention(inner, self._plain_backend)
        try:
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            set_attention(inner, setting.backend, sliced=setting.is_sliced)

    # Making batches, and running the model on them.

    def _full_batch(self, collator: Collator, long: Sample, short: Sample) -> Batch:
        return self._collate(collator, self._samples.full_packs(collator, first=long, last=short))

    def _collate(self, collator: Collator, packs: list[Pack]) -> Batch:
        return to_device(replace(collator, objective="sft")(packs), self._device)

    def _batch_of_one(self, sample: Sample) -> Batch:
        batch = replace(self._collator, attention="padded", pad_to_multiple_of=1).pad([sample])
        return to_device(batch, self._device)

    def _logits(self, batch: Batch) -> Tensor:
        """Return the logits of the trained targets, of shape (targets, vocabulary)."""
        return self._logits_by_row(batch)[unsliced(batch)["target_weights"] > 0]

    def _logits_by_row(self, batch: Batch) -> Tensor:
        """Return the logits of the whole batch's `target_ids`, of shape (rows, targets, vocabulary)."""
        with torch.no_grad():
            return all_targets(target_logits(self._model, batch).float(), batch)

    def _gradients(self, loss_of: Callable[[Any, Batch], Tensor], batch: Batch) -> list[Tensor]:
        """Return the loss, a gradient of the embeddings, and a projection of each weight's gradient. Set no `.grad`."""
        # A small table of zeros is added to the embeddings. It has a gradient even where they are frozen or sharded.
        features = self._embeddings.weight.shape[1]
        offsets = torch.zeros(_OFFSET_ROWS, features, device=self._device, requires_grad=True)

        def add_offsets(layer: Any, inputs: tuple[Tensor, ...], embeddings: Tensor) -> Tensor:
            ids = inputs[0]
            return embeddings + torch.nn.functional.embedding(ids % _OFFSET_ROWS, offsets).to(embeddings.dtype)

        weights = [
            weight for weight in self._model.parameters() if weight.requires_grad and not isinstance(weight, DTensor)
        ]
        torch.clear_autocast_cache()  # a weight that was cast without gradients would get none
        with torch.enable_grad(), self._embeddings.register_forward_hook(add_offsets):
            loss = loss_of(self._model, batch)
        # The backward pass runs outside autocast, as that of a training step does.
        with torch.autocast(self._device.type, enabled=False):
            offset_gradient, *weight_gradients = torch.autograd.grad(loss, [offsets, *weights], materialize_grads=True)
            gradients = [loss.detach(), offset_gradient, *map(_project, weight_gradients)]
        slicing = batch.get("slicing")
        if slicing is None:
            return gradients
        return [sum_over_slices(gradient, slicing) / slicing.size for gradient in gradients]

    def _with_rounding_noise(self) -> Any:
        """Return a context in which the embeddings are moved at random in their last bit."""

        def add_noise(layer: Any, inputs: Any, embeddings: Tensor) -> Tensor:
            normal = self._noise_generator.standard_normal(embeddings.shape, np.float32)
            noise = torch.from_numpy(normal).to(embeddings.device)
            return (embeddings * (1 + noise * torch.finfo(self._dtype).eps / 4)).to(embeddings.dtype)

        return self._embeddings.register_forward_hook(add_noise)


def _project(gradient: Tensor) -> Tensor:
    """Return a fixed weighted sum of a gradient's rows, which takes far less memory to keep."""
    rows = torch.atleast_2d(gradient).flatten(0, -2).float()
    return torch.arange(len(rows), device=rows.device).cos() @ rows


def _logit_errors(logits: Tensor, expected: Tensor) -> Tensor:
    """Return the relative error of each target's logits. A shift of them all changes no probability, and is ignored."""
    logits = logits - logits.mean(-1, keepdim=True)
    expected = expected - expected.mean(-1, keepdim=True)
    return (logits - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)


def _gradient_errors(gradients: list[Tensor], expected_gradients: list[Tensor]) -> Tensor:
    """Return a tensor of shape (2, gradients).

    Its first row is the relative error of each gradient. The second is the part of that error which only scales the
    gradient. Rounding hardly touches that part, so a wrong factor shows there even in bfloat16.
    """
    norms = torch.stack([expected.norm() for expected in expected_gradients])
    norms = norms.clamp_min(_FAINT_GRADIENT * norms[norms > 0].median())
    distances = []
    along_expected = []
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        difference = gradient - expected
        distances.append(difference.norm())
        along_expected.append((difference * expected).sum().abs())
    return torch.stack([torch.stack(distances) / norms, torch.stack(along_expected) / norms**2])
