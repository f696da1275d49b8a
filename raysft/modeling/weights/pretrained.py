"""The model that a run starts from: its class, its files and its weights, in a folder or at one Hub revision."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import orjson
import torch
import transformers
from huggingface_hub import snapshot_download
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoConfig,
)
from transformers.core_model_loading import set_param_for_module
from transformers.utils import cached_file

from raysft.console import verbose
from raysft.errors import RaysftError
from raysft.files import file_checksum
from raysft.modeling.anatomy import towers
from raysft.modeling.weights.skeleton import Skeleton
from raysft.modeling.weights.weight_files import WeightFiles
from raysft.store.manifest import digest

_DEQUANTISED = ("mxfp4", "fp8")
_READERS = 8
PATCH_TESTED_ON = "5.27"
"""The version of transformers whose private `_load_pretrained_model` is known to allow what `_loading_by` does."""


@dataclass(frozen=True)
class Pretrained:
    name: str
    """A Hub name, or an absolute folder."""
    revision: str | None = None
    """The Hub's commit. None for a folder."""
    text_only: bool = False
    """Load the language model alone, where transformers has a class for that. Runs of raysft 0.1.0 did."""
    classifier: bool = False
    """Load it as a sequence classifier with one label: a reward model."""

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> "Pretrained":
        """The model of this name, pinned to `revision`, or else to the Hub's newest commit."""
        if os.path.isdir(folder := os.path.abspath(os.path.expanduser(name))):
            return cls(folder)
        return cls(name, cls(name, revision).folder().name)

    def folder(self, *patterns: str) -> Path:
        """Where its files lie on this machine. Those that match `patterns` are downloaded first."""
        if os.path.isdir(self.name):
            return Path(self.name)
        with self._explained():
            if patterns:
                snapshot_download(self.name, revision=self.revision, allow_patterns=list(patterns))
            return Path(cached_file(self.name, "config.json", revision=self.revision)).parent

    def config(self) -> Any:
        with self._explained():
            return AutoConfig.from_pretrained(self.name, revision=self.revision)

    @cached_property
    def quantisation(self) -> str | None:
        """The method that its weights are quantised by. Raises for one that cannot be undone."""
        settings = _quantisation_settings(self.config())
        if settings is None:
            return None
        method = settings.get("quant_method", "bitsandbytes")
        if method not in _DEQUANTISED:
            raise RaysftError(
                f"{self.name} is quantised with {method}, and only {' and '.join(_DEQUANTISED)} weights are "
                "dequantised. Give --model the unquantised model, or train an adapter on it with raysft.StoreTrainer."
            )
        if method == "fp8" and find_spec("accelerate") is None:
            raise RaysftError(f"{self.name} has fp8 weights, which need accelerate. Run: pip install accelerate.")
        return str(method)

    def weights_name(self) -> str:
        """Changes whenever its weights do."""
        if self.revision:
            return self.revision
        paths = self.weight_files() or sorted(self.folder().glob("*.bin"))
        with self._explained(), ThreadPoolExecutor(_READERS) as pool:
            return digest(list(pool.map(file_checksum, map(str, paths))))

    def architecture(self) -> Any:
        """The model on the meta device, from its config alone: no weights are downloaded."""
        kind, config = self._class_and_config()
        with self._explained(), torch.device("meta"):
            model = kind._from_config(config)
        return _without_trained_towers(model)

    def skeleton(self, dtype: torch.dtype) -> Skeleton:
        """The model with its buffers, and with any vision or audio tower frozen. Its weights are yet to be read."""
        kind, config = self._class_and_config()
        opened: list[WeightFiles] = []

        def open_files(model: Any, given: Any, paths: list[str], settings: Any) -> tuple[Any, None]:
            opened.append(WeightFiles(model, paths, settings))
            _read_what_loading_needs(model, opened[0])
            return opened[0].report, None

        with self._explained(), _loading_by(kind, open_files):
            # Where `kernels` is installed, transformers would fetch code from the Hub at the first step on a GPU.
            model, found = kind.from_pretrained(
                self.name,
                revision=self.revision,
                config=config,
                dtype=dtype,
                output_loading_info=True,
                use_kernels=False,
            )
        if not opened:
            raise RaysftError(
                f"transformers {transformers.__version__} read {self.name} in a way that raysft does not know. "
                "Give --model a folder with a model.safetensors or its index, "
                f"or run: pip install 'transformers~={PATCH_TESTED_ON}.0'."
            )
        if missing := sorted(set(found["missing_keys"]) - {"score.weight"}):
            raise RaysftError(
                f"{self.name} lacks {len(missing):,} weights of a {type(model).__name__}, such as {missing[0]}, so "
                "they would be random. Download it again, or give --model one that has them."
            )
        every = model.named_parameters(remove_duplicate=False)
        stored_as = {parameter: name for name, parameter in every if name in opened[0]}
        unread = {name: stored_as[parameter] for name, parameter in model.named_parameters() if parameter.is_meta}
        return Skeleton(_without_trained_towers(model), opened[0], unread, untied_names(model))

    def load(self, dtype: torch.dtype, device: torch.device | str = "cpu") -> Any:
        """The whole model on a device, dequantised."""
        return self.skeleton(dtype).filled(device)

    def weight_files(self) -> list[Path]:
        """Its safetensors files, once it has been loaded on this machine."""
        folder = self.folder()
        if (whole := folder / "model.safetensors").exists():
            return [whole]
        index = folder / "model.safetensors.index.json"
        names = orjson.loads(index.read_bytes())["weight_map"].values() if index.exists() else ()
        return [folder / name for name in sorted(set(names))]

    def model_class(self, config: Any) -> Any:
        """The class that it was released as, which is the one that serves it."""
        mappings = [MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING] * (not self.text_only) + [MODEL_FOR_CAUSAL_LM_MAPPING]
        classes = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
        if not classes or config.is_encoder_decoder:
            raise RaysftError(
                f"{self.name} is a {config.model_type} model, not a causal language model. Name another --model."
            )
        if self.classifier:
            if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
                raise RaysftError(
                    f"transformers has no sequence classifier for {config.model_type} models, so {self.name} cannot "
                    "be a reward model. Name another --model."
                )
            return MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
        return next((one for one in classes if one.__name__ in (config.architectures or ())), classes[0])

    def _class_and_config(self) -> tuple[Any, Any]:
        kind = self.model_class(whole := self.config())
        config = whole if isinstance(whole, kind.config_class) else whole.get_text_config()
        if (settings := _quantisation_settings(whole)) is not None and self.quantisation:
            config.quantization_config = {**settings, "dequantize": True}
        if self.classifier:
            config.num_labels = 1
        return kind, config

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ImportError as error:
            cause = " ".join(str(error).split()).partition(". ")[0]
            raise RaysftError(
                f"{self.name} needs a package that is not installed: {cause}. Install it on every node."
            ) from None
        except (OSError, ValueError) as error:
            raise RaysftError(
                f"cannot load the model {self.name}: {first_line(error)} "
                "Give --model a Hub name, or a folder with weights."
            ) from None


@contextmanager
def _loading_by(kind: Any, load: Callable[..., Any]) -> Iterator[None]:
    """In this block, `from_pretrained` calls `load` where it would read the weights, and does all else as ever.

    transformers has no public way to do that. Its `distributed_config` shards as it reads, before an adapter or new
    tokens can be added.
    """
    own = vars(kind).get("_load_pretrained_model")
    kind._load_pretrained_model = staticmethod(load)
    try:
        yield
    finally:
        del kind._load_pretrained_model
        if own:
            kind._load_pretrained_model = own


def _read_what_loading_needs(model: Any, files: WeightFiles) -> None:
    """The buffers, and any two weights that transformers will compare before it ties them."""
    names = [name for name, _ in model.named_buffers() if name in files]
    for pair in model.all_tied_weights_keys.items():
        if all(name in files for name in pair):
            names += pair
    for name in names:
        set_param_for_module(model, name, files.read(name), files.report, None)


def _without_trained_towers(model: Any) -> Any:
    for tower in towers(model).values():
        tower.requires_grad_(False)
    return model


def untied_names(model: Any) -> list[str]:
    """The names of a model's tensors, without those that are tied to others."""
    held = model.state_dict(keep_vars=True)
    tied = {name for name, other in model.all_tied_weights_keys.items() if held.get(name) is held.get(other)}
    return [name for name in held if name not in tied]


@contextmanager
def quietly() -> Iterator[None]:
    """Keep transformers' warnings and progress bars off the terminal, unless --verbose is given."""
    logging = transformers.logging
    with ExitStack() as stack:
        if not verbose():
            stack.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity_error()
        if not verbose() and logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") + "."


def _quantisation_settings(config: Any) -> Any:
    return getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
