"""This file loads a model's tokenizer and templates as plain data, which workers use without transformers or the Hub.

The tokenizer is first *resolved*: transformers loads it and saves it again, for the reason that `resolve` gives.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import orjson
import xxhash

from raysft.errors import RaysftError, UsageError
from raysft.files import cache_folder
from raysft.images.rules import PROCESSOR_FILES
from raysft.recipe.schema import Recipe
from raysft.tokenizing import resolve
from raysft.tokenizing.finding import TOKENIZER_FILES, ModelLocation, find_model


@dataclass(frozen=True)
class ModelFiles:
    name: str
    files: dict[str, bytes] = field(repr=False)
    """The files of the tokenizer and the templates, by name. They go into the store."""
    templates: dict[str, str] = field(default_factory=dict, repr=False)
    variables: dict[str, str] = field(default_factory=dict)
    """The special tokens that a template may use, such as `bos_token` and `eos_token`."""
    added_ids: tuple[int, ...] = ()
    """The ids of the recipe's `add_tokens` that the model did not have."""
    tokenizer_file: str = "tokenizer.json"
    """The key in `files` of the tokenizer itself."""
    renderer: str = "jinja"
    """The renderer's name in `rendering.registry`."""
    notices: tuple[str, ...] = ()
    origin: dict[str, str] = field(default_factory=dict)
    """The absolute `folder` of a local model, or the `revision` of a model on the Hub."""
    processor: dict[str, str] = field(default_factory=dict, repr=False)
    """For a model that sees images, the text of its config and of each of its processor's files."""


class _ResolvedTokenizer(NamedTuple):
    files: dict[str, bytes]
    variables: dict[str, str]
    added_ids: tuple[int, ...]


def load_model_files(recipe: Recipe, location: ModelLocation | None = None) -> ModelFiles:
    """Load the recipe's model. A caller that has run `find_model` already can pass its result."""
    location = location or find_model(recipe)
    if Path(location.name).expanduser().exists():
        origin = {"folder": os.path.abspath(location.folder)}
    else:  # The Hub's cache names a snapshot's folder after its commit.
        origin = {"revision": location.folder.name}
    processor: dict[str, str] = {}
    if location.renderer == "jinja":  # No other renderer writes the place of an image.
        processor = _read_processor_files(location.folder)
    if location.mistral_file:
        model = _load_for_mistral_common(location, location.mistral_file, recipe.add_tokens)
    else:
        model = _load_for_tokenizers(location, recipe.add_tokens)
    return replace(model, origin=origin, processor=processor)


def _read_processor_files(folder: Path) -> dict[str, str]:
    """Return the text of the model's config and of its processor's files, or nothing if it sees no images."""
    names = [name for name in ("config.json", *PROCESSOR_FILES) if (folder / name).is_file()]
    texts = {name: (folder / name).read_text(encoding="utf-8-sig") for name in names}
    sees_images = len(texts) > 1 and '"vision_config"' in texts.get("config.json", "")
    return texts if sees_images else {}


def _load_for_mistral_common(location: ModelLocation, file: Path, add_tokens: list[str]) -> ModelFiles:
    if add_tokens:
        raise UsageError("mistral-common's tokenizers take no added tokens. Drop add_tokens.")
    name = _standard_mistral_name(file.name)
    return ModelFiles(location.name, {name: file.read_bytes()}, tokenizer_file=name, renderer=location.renderer)


def _standard_mistral_name(file_name: str) -> str:
    """Return the name under which a model's folder would hold this file, such as `tokenizer.model.v3`."""
    if file_name.endswith(".json"):
        return "tekken.json"
    return "tokenizer" + file_name[file_name.rindex(".model.v") :]


def _load_for_tokenizers(location: ModelLocation, add_tokens: list[str]) -> ModelFiles:
    tokenizer = _resolve_tokenizer(location, add_tokens)
    files = dict(tokenizer.files)
    for name, source in location.templates.items():
        if name == "default":
            files["chat_template.jinja"] = source.encode()
        else:
            files[f"additional_chat_templates/{name}.jinja"] = source.encode()
    return ModelFiles(
        location.name,
        files,
        templates=location.templates,
        variables=tokenizer.variables,
        added_ids=tokenizer.added_ids,
        renderer=location.renderer,
        notices=location.notices,
    )


def _resolve_tokenizer(location: ModelLocation, add_tokens: list[str]) -> _ResolvedTokenizer:
    """Return the tokenizer as transformers loads it. That takes seconds, so the result is cached on disk."""
    cached = cache_folder() / "tokenizers" / _cache_key(location.folder, add_tokens)
    if cached.is_dir():
        return _read_resolved(cached)
    with tempfile.TemporaryDirectory() as scratch:
        failure = _run_resolve(location.folder, scratch, add_tokens)
        if failure:
            raise RaysftError(
                f"cannot load the tokenizer of {location.name} ({failure[:300]}). "
                "Give --model a folder that AutoTokenizer loads without remote code."
            )
        with suppress(OSError):  # A cache that cannot be written only costs time.
            unfinished = cached.with_suffix(f".{os.getpid()}")
            shutil.copytree(scratch, unfinished)
            unfinished.rename(cached)
        return _read_resolved(Path(scratch))


def _cache_key(folder: Path, add_tokens: list[str]) -> str:
    """Hash all that the resolved tokenizer depends on, which includes the code that resolves it."""
    key = xxhash.xxh3_128(orjson.dumps([*_library_versions(), add_tokens]))
    model_files = {file for pattern in TOKENIZER_FILES for file in folder.glob(pattern)}
    for file in [Path(resolve.__file__), *sorted(model_files)]:
        key.update(file.name.encode() + file.read_bytes())
    return key.hexdigest()


@cache
def _library_versions() -> tuple[str, str]:
    return version("transformers"), version("tokenizers")


def _run_resolve(folder: Path, out: str, add_tokens: list[str]) -> str | None:
    """Have transformers save the tokenizer into `out`. Return the cause of a failure, or None."""
    if "transformers.tokenization_utils_base" in sys.modules:  # The import is paid for already.
        return resolve.resolve(str(folder), out, add_tokens)
    # -P keeps the script's folder off the path, where its modules would hide others of the same name.
    command = [sys.executable, "-P", resolve.__file__, str(folder), out, orjson.dumps(add_tokens).decode()]
    process = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if process.returncode == 0:
        return None
    error_lines = process.stderr.strip().splitlines()
    if error_lines:
        return error_lines[-1]
    return f"exit status {process.returncode}"


def _read_resolved(folder: Path) -> _ResolvedTokenizer:
    files = {file.name: file.read_bytes() for file in sorted((folder / "files").iterdir()) if file.is_file()}
    facts = orjson.loads((folder / "facts.json").read_bytes())
    return _ResolvedTokenizer(files, facts["variables"], tuple(facts["added_ids"]))
