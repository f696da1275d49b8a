"""A `Pretrained` is the model that a run starts from, in a folder or at one revision on the Hub.

It gives the model's config, class and files. It loads the model as a skeleton, whose weights are read later.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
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
from raysft.store.scores import model_stamp

PATCH_TESTED_ON = "5.27"
"""The version of transformers whose private `_load_pretrained_model` is known to allow what `_loading_by` does."""
_DEQUANTISED_METHODS = ("mxfp4", "fp8")
_READER_THREADS = 8
_USUAL_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")


@dataclass(frozen=True)
class Pretrained:
    name: str
    """A Hub name, or the absolute path of a folder."""
    revision: str | None = None
    """The commit on the Hub. A folder has none."""
    text_only: bool = False
    """Load the language model alone, where transformers has a class for that. Runs of raysft 0.1.0 did so."""
    classifier: bool = False
    """Load it as a reward model, which is a sequence classifier with one label."""
    stamp: str | None = field(default=None, compare=False)
    """A hash of the sizes and times that a folder's files had when it was found, before any was read."""

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> "Pretrained":
        """Return the model of this name. One on the Hub is pinned to `revision`, or else to the newest commit."""
        folder = os.path.abspath(os.path.expanduser(name))
        if os.path.isdir(folder):
            return cls(folder, stamp=model_stamp(folder))
        commit = cls(name, revision).folder().name  # the Hub's cache names a snapshot's folder after its commit
        return cls(name, commit)

    def folder(self, *patterns: str) -> Path:
        """Return the folder of its files on this machine. Those that match `patterns` are downloaded first."""
        if os.path.isdir(self.name):
            return Path(self.name)
        with self._explaining_errors():
            if patterns:
                snapshot_download(self.name, revision=self.revision, allow_patterns=list(patterns))
            return Path(cached_file(self.name, "config.json", revision=self.revision)).parent

    def config(self) -> Any:
        with self._explaining_errors():
            return AutoConfig.from_pretrained(self.name, revision=self.revision)

    @cached_property
    def quantisation(self) -> str | None:
        """The method that its weights are quantised by, if any. This raises for a method that cannot be undone."""
        settings = _quantisation_settings(self.config())
        if settings is None:
            return None
        method = settings.get("quant_method", "bitsandbytes")
        if method not in _DEQUANTISED_METHODS:
            raise RaysftError(
                f"{self.name} is quantised with {method}, and only {' and '.join(_DEQUANTISED_METHODS)} weights are "
                "dequantised. Give --model the unquantised model, or train an adapter on it with raysft.StoreTrainer."
            )
        if method == "fp8" and find_spec("accelerate") is None:
            raise RaysftError(f"{self.name} has fp8 weights, which need accelerate. Run: pip install accelerate.")
        return str(method)

    def weight_files(self) -> list[Path]:
        """Return its safetensors files. A model on the Hub has them only once it has been loaded on this machine."""
        named_in_config = self._weights_named_in_config()
        return self._files_named([named_in_config] if named_in_config else _USUAL_WEIGHT_FILES)

    def _weights_named_in_config(self) -> str | None:
        with self._explaining_errors():
            return orjson.loads((self.folder() / "config.json").read_bytes()).get("transformers_weights")

    def _files_named(self, names: Sequence[str]) -> list[Path]:
        """Return the first of these files that exists, or the files that it lists if it is an index."""
        folder = self.folder()
        paths = [folder / name for name in names if (folder / name).exists()]
        if not paths or paths[0].suffix != ".json":
            return paths[:1]
        index = paths[0]
        file_names = orjson.loads(index.read_bytes())["weight_map"].values()
        return [folder / name for name in sorted(set(file_names))]

    def weights_name(self) -> str:
        """Return a name that changes whenever its weights do: the commit, or else a digest of the files."""
        if self.revision:
            return self.revision
        if (self.folder() / "adapter_config.json").exists():  # transformers would add it to the weights
            raise RaysftError(
                f"{self.name} holds an adapter beside its weights. Merge the two with peft's `merge_and_unload`, "
                "or move the adapter's files away."
            )
        return self._digest_of(self.weight_files())

    def is_known_as(self, recorded: str | None, weights: str | None) -> bool:
        """Return whether a run recorded the weights that it has now, whose `weights_name` is `weights`."""
        if recorded == weights:
            return True
        if not (os.path.isdir(self.name) and self._weights_named_in_config()):
            return False
        return recorded == self._digest_of(self._files_named(_USUAL_WEIGHT_FILES))  # earlier releases hashed these

    def is_untouched(self) -> bool:
        """Return whether its stamp shows that its weights are as they were found. Another node's copy has another."""
        if self.stamp is None or self.stamp != model_stamp(self.name):
            return False
        return all(path.parent == self.folder() for path in self.weight_files())  # a stamp covers no inner folder

    def _digest_of(self, weight_files: list[Path]) -> str:
        paths = weight_files or sorted(self.folder().glob("*.bin"))
        with self._explaining_errors(), ThreadPoolExecutor(_READER_THREADS) as pool:
            return digest(list(pool.map(file_checksum, map(str, paths))))

    def model_class(self, config: Any) -> Any:
        """Return the class to load it as: the class it was released as, since that is the one that serves it."""
        mappings = [MODEL_FOR_CAUSAL_LM_MAPPING]
        if not self.text_only:
            mappings.insert(0, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
        candidates = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
        if not candidates or config.is_encoder_decoder:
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
        for candidate in candidates:
            if candidate.__name__ in (config.architectures or ()):
                return candidate
        return candidates[0]

    def architecture(self) -> Any:
        """Return the model on the meta device, made from its config alone. No weights are downloaded."""
        model_class, config = self._class_and_config()
        with self._explaining_errors(), torch.device("meta"):
            model = model_class._from_config(config)
        _freeze_towers(model)
        return model

    def skeleton(self, dtype: torch.dtype) -> Skeleton:
        """Return the model with its buffers, and with any tower frozen. Its weights are yet to be read."""
        model, files = self._load_without_weights(dtype)
        # Tied weights are one parameter with several names, of which the files may have only one.
        all_names = model.named_parameters(remove_duplicate=False)
        name_in_files = {parameter: name for name, parameter in all_names if name in files}
        unread = {name: name_in_files[parameter] for name, parameter in model.named_parameters() if parameter.is_meta}
        _freeze_towers(model)
        return Skeleton(model, files, unread, untied_names(model))

    def load(self, dtype: torch.dtype, device: torch.device | str = "cpu") -> Any:
        """Return the whole model on a device, dequantised."""
        return self.skeleton(dtype).filled(device)

    def _load_without_weights(self, dtype: torch.dtype) -> tuple[Any, WeightFiles]:
        """Run `from_pretrained`, but only open the weight files where it would read them."""
        model_class, config = self._class_and_config()
        opened: list[WeightFiles] = []

        def open_files(model: Any, state_dict: Any, paths: list[str], settings: Any) -> tuple[Any, None]:
            opened.append(WeightFiles(model, paths, settings))
            _read_what_loading_needs(model, opened[0])
            return opened[0].report, None

        with self._explaining_errors(), _loading_by(model_class, open_files):
            model, loading_info = model_class.from_pretrained(
                self.name,
                revision=self.revision,
                config=config,
                dtype=dtype,
                output_loading_info=True,
                # Where `kernels` is installed, transformers would fetch code from the Hub at the first step on a GPU.
                use_kernels=False,
            )
        if not opened:
            raise RaysftError(
                f"transformers {transformers.__version__} read {self.name} in a way that raysft does not know. "
                "Give --model a folder with a model.safetensors or its index, "
                f"or run: pip install 'transformers~={PATCH_TESTED_ON}.0'."
            )
        missing = sorted(set(loading_info["missing_keys"]) - {"score.weight"})  # a new reward model has no score yet
        if missing:
            raise RaysftError(
                f"{self.name} lacks {len(missing):,} weights of a {type(model).__name__}, such as {missing[0]}, so "
                "they would be random. Download it again, or give --model one that has them."
            )
        return model, opened[0]

    def _class_and_config(self) -> tuple[Any, Any]:
        full_config = self.config()
        model_class = self.model_class(full_config)
        config = full_config
        if not isinstance(full_config, model_class.config_class):
            config = full_config.get_text_config()
        settings = _quantisation_settings(full_config)
        if settings is not None and self.quantisation:
            config.quantization_config = {**settings, "dequantize": True}
        if self.classifier:
            config.num_labels = 1
        return model_class, config

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Turn the errors of transformers and of the Hub into messages with a remedy."""
        try:
            yield
        except ImportError as error:
            first_sentence = " ".join(str(error).split()).partition(". ")[0]
            raise RaysftError(
                f"{self.name} needs a package that is not installed: {first_sentence}. Install it on every node."
            ) from None
        except (OSError, ValueError) as error:
            raise RaysftError(
                f"cannot load the model {self.name}: {first_line(error)} "
                "Give --model a Hub name, or a folder with weights."
            ) from None


@contextmanager
def _loading_by(model_class: Any, load: Callable[..., Any]) -> Iterator[None]:
    """In this context, `from_pretrained` calls `load` where it would read the weights, and does all else as usual.

    transformers has no public way to do that. Its `distributed_config` shards as it reads, before an adapter or new
    tokens can be added.
    """
    overriding_method = vars(model_class).get("_load_pretrained_model")  # most classes only inherit it
    model_class._load_pretrained_model = staticmethod(load)
    try:
        yield
    finally:
        del model_class._load_pretrained_model
        if overriding_method:
            model_class._load_pretrained_model = overriding_method


def _read_what_loading_needs(model: Any, files: WeightFiles) -> None:
    """Read the buffers, and any two weights that transformers will compare before it ties them."""
    names = [name for name, _ in model.named_buffers() if name in files]
    for name, tied_to in model.all_tied_weights_keys.items():
        if name in files and tied_to in files:
            names += [name, tied_to]
    for name in names:
        set_param_for_module(model, name, files.read(name), files.report, None)


def _freeze_towers(model: Any) -> None:
    for tower in towers(model).values():
        tower.requires_grad_(False)


def _quantisation_settings(config: Any) -> Any:
    settings = getattr(config, "quantization_config", None)
    return settings or getattr(config.get_text_config(), "quantization_config", None)


def untied_names(model: Any) -> list[str]:
    """Return the names of a model's tensors, without those that are tied to others."""
    tensors = model.state_dict(keep_vars=True)
    tied = {name for name, tied_to in model.all_tied_weights_keys.items() if tensors.get(name) is tensors.get(tied_to)}
    return [name for name in tensors if name not in tied]


@contextmanager
def quietly() -> Iterator[None]:
    """Keep transformers' warnings and progress bars off the terminal, unless --verbose is given."""
    logging = transformers.logging
    with ExitStack() as stack:
        if not verbose():
            stack.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity_error()
            if logging.is_progress_bar_enabled():
                stack.callback(logging.enable_progress_bar)
                logging.disable_progress_bar()
        yield


def first_line(error: Exception) -> str:
    """Return the first line of an error's message, ending in one full stop."""
    return str(error).strip().partition("\n")[0].rstrip(".") + "."
