"""This file finds a model's tokenizer files and chat templates, and chooses the renderer for them.

It loads no tokenizer, so it is quick, and a user's mistake shows before Ray starts.
"""

import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import orjson

from raysft.errors import RaysftError, UsageError
from raysft.images.rules import PROCESSOR_FILES
from raysft.recipe.schema import Recipe

_VOCABULARY_FILES = [
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "*.model", "tokenizer.model.v*", "tekken.json"),
]
TOKENIZER_FILES = ["config.json", *_VOCABULARY_FILES]
"""These patterns match all the files that decide which tokenizer transformers loads."""
_TEMPLATE_FILES = ["chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"]
_TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".txt")
_MISTRAL_FILE = re.compile(r".*tekken.*\.json|.*\.model\.v\d+(m\d+)?")

_BUILT_IN_TEMPLATES = {"chatml": "jinja", "plain": "jinja", "mistral": "mistral", "steerlm": "steerlm"}
"""Each built-in value of `chat_template` names its renderer in `rendering.registry`.

One that Jinja renders has a file of its name in the folder `builtin`.
"""
_BUILT_IN_FOLDER = Path(__file__).parent / "builtin"


@dataclass(frozen=True)
class ModelLocation:
    """This says where a model's tokenizer lies, and how its chats are to be rendered."""

    name: str
    folder: Path
    templates: dict[str, str]
    """The Jinja sources by name. It is empty if the model has none, or if its renderer uses none."""
    mistral_file: Path | None = None
    """The tokenizer's file, if mistral-common is to render and tokenize."""
    notices: tuple[str, ...] = ()
    renderer: str = "jinja"

    @property
    def renders_chats(self) -> bool:
        return self.renderer != "jinja" or bool(self.templates)


def find_model(recipe: Recipe) -> ModelLocation:
    """Find the recipe's model, which is a folder, a Hub name, or a tokenizer file of Mistral's."""
    name = recipe.model
    if not name:
        raise UsageError("no model is named. Give --model, a Hub name or a local folder, or `model:` in the recipe.")
    path = Path(name).expanduser()
    if path.is_file():
        if not _MISTRAL_FILE.fullmatch(path.name):
            raise RaysftError(f"--model {name} is a file. Name the folder that holds the tokenizer.")
        model = ModelLocation(name, path.parent, templates={}, mistral_file=path)
    elif path.is_dir():
        model = _search_folder(name, path)
    else:
        model = _search_folder(name, _download(name, flag="--model"))

    choice = recipe.chat_template
    renderer = "jinja"
    if choice in _BUILT_IN_TEMPLATES:
        renderer = _BUILT_IN_TEMPLATES[choice]
    elif not choice and model.mistral_file:
        renderer = "mistral"

    if renderer == "jinja":
        return ModelLocation(name, model.folder, _choose_templates(choice, model.templates))
    if renderer == "mistral":  # This renderer brings a tokenizer of its own.
        return _with_mistral_common(model, was_asked_for=bool(choice))
    return ModelLocation(name, model.folder, templates={}, renderer=renderer)


def may_have_processor(name: str, revision: str | None) -> bool:
    """Return whether a folder, or a Hub model at this commit, has a processor. It may if its files cannot be found."""
    folder = Path(name).expanduser()
    if revision:
        try:
            folder = _download(name, flag="--model", revision=revision)
        except RaysftError:
            return True
    return not folder.is_dir() or any((folder / file).is_file() for file in PROCESSOR_FILES)


def no_template_error(model: str | None) -> RaysftError:
    """Return the error for chats that are to be rendered by a model with no chat template."""
    return RaysftError(
        f"{model} has no chat template. Give --chat-template a Jinja file, or the built-in `chatml` or `plain`."
    )


def _search_folder(name: str, folder: Path) -> ModelLocation:
    """Return all that a model's folder offers: every template, and any file for mistral-common."""
    files = sorted(folder.iterdir())
    if not any(file.match(pattern) for file in files for pattern in _VOCABULARY_FILES):
        raise RaysftError(f"{name} holds no tokenizer. Give --model a folder or Hub name with tokenizer.json.")
    mistral_file = next((file for file in files if _MISTRAL_FILE.fullmatch(file.name)), None)
    return ModelLocation(name, folder, _read_templates(folder), mistral_file)


def _with_mistral_common(model: ModelLocation, was_asked_for: bool) -> ModelLocation:
    """Choose mistral-common. If it is neither installed nor asked for, fall back on the model's Jinja templates."""
    if model.mistral_file is None:
        raise RaysftError(f"{model.name} has no tekken.json or tokenizer.model.v*. Drop --chat-template mistral.")
    if find_spec("mistral_common"):
        return ModelLocation(
            model.name, model.folder, templates={}, mistral_file=model.mistral_file, renderer="mistral"
        )
    remedy = "Install raysft with its `mistral` extra"
    if was_asked_for or not model.templates:
        raise RaysftError(f"{model.name} needs mistral-common. {remedy}.")
    notice = f"{model.name}'s Jinja template is used, and may differ from mistral-common. {remedy} to use that."
    return ModelLocation(model.name, model.folder, model.templates, notices=(notice,))


def _choose_templates(choice: str | None, model_templates: dict[str, str]) -> dict[str, str]:
    """Return the Jinja templates that `chat_template` asks for, under the names `default` and maybe `tool_use`."""
    if choice is None:
        return _usual_templates(model_templates)
    if choice in model_templates:
        return {"default": model_templates[choice]}
    if choice in _BUILT_IN_TEMPLATES:
        return {"default": _read_text(_BUILT_IN_FOLDER / f"{choice}.jinja")}

    path = Path(os.path.expanduser(choice))
    if os.path.isdir(path):
        return _borrow_templates(choice, path)
    looks_like_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", choice) and path.suffix not in _TEMPLATE_SUFFIXES
    if looks_like_hub_name and not path.parent.is_dir():
        return _borrow_templates(choice, _download(choice, flag="--chat-template"))
    if not os.path.isfile(path):
        names = ", ".join([*_BUILT_IN_TEMPLATES, *model_templates])
        raise RaysftError(f"chat template {choice} is not a file. Give a Jinja file, a model, or one of: {names}.")
    return {"default": _read_text(path)}


def _usual_templates(templates: dict[str, str]) -> dict[str, str]:
    if templates and "default" not in templates:
        raise UsageError(f"the model has no default template. Give --chat-template one of: {', '.join(templates)}.")
    return {name: templates[name] for name in ("default", "tool_use") if name in templates}


def _borrow_templates(other_model: str, folder: Path) -> dict[str, str]:
    templates = _read_templates(folder)
    if "default" not in templates:
        raise RaysftError(f"{other_model} has no chat template. Give --chat-template a chat model, or a Jinja file.")
    return _usual_templates(templates)


def _read_templates(folder: Path) -> dict[str, str]:
    """Return a model's templates by name. Jinja files come first, and then the older places in JSON files."""
    templates = {file.stem: _read_text(file) for file in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        templates["default"] = _read_text(folder / "chat_template.jinja")
    for file in (folder / "tokenizer_config.json", folder / "chat_template.json"):
        if not templates and file.exists():
            templates = _read_json_templates(file)
    return templates


def _read_json_templates(file: Path) -> dict[str, str]:
    try:
        templates = orjson.loads(_read_text(file)).get("chat_template") or {}
    except orjson.JSONDecodeError as error:
        raise RaysftError(f"{file} is not valid JSON ({error}). Download or save the model again.") from None
    if isinstance(templates, str):
        return {"default": templates}
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}
    return templates


def _read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise RaysftError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


def _download(name: str, flag: str, revision: str | None = None) -> Path:
    """Download a Hub model's tokenizer, templates and processor, and return their folder. `flag` named the model."""
    remedy = f"Check the name; for a gated model run `hf auth login`; or give {flag} a local folder."
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise RaysftError(f"model {name} is neither a folder nor a Hub name. {remedy}")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class HiddenProgressBar(tqdm):
        def __init__(self, *args: object, **kwargs: object) -> None:
            super().__init__(*args, **{**kwargs, "disable": True})

    patterns = [*TOKENIZER_FILES, *_TEMPLATE_FILES, *PROCESSOR_FILES]
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=HiddenProgressBar))
    except Exception as error:
        response = getattr(error.__cause__ or error, "response", None)
        status = getattr(response, "status_code", None)
        cause = f"HTTP {status}" if status else type(error).__name__
        raise RaysftError(f"model {name} is not a folder, and the Hub did not give it ({cause}). {remedy}") from None
