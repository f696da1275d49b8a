"""Ask transformers which tokenizer a model folder means, and save the answer.

transformers rebuilds many tokenizers from their class, so its ids can differ from those of the folder's
tokenizer.json (SmolLM2's do, before digits). The model is served with transformers' ids, so it is trained on them.

Unless transformers is loaded already, this runs as a script, where torch can be hidden: that saves most of the import.
"""

import json
import sys
from pathlib import Path


def resolve(folder: str, out: str, add_tokens: list[str]) -> str | None:
    """Gives the cause of a failure."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        _save(folder, out, add_tokens)
    except Exception as error:
        return " ".join(f"{type(error).__name__}: {error}".split())
    finally:
        logging.set_verbosity(verbosity)
    return None


def vocabulary_option(folder: str) -> dict[str, str]:
    """Names `tokenizer.model` to AutoTokenizer, which misses it if the folder lists `tokenizer.model.v*` first."""
    pieces = Path(folder, "tokenizer.model")
    ambiguous = pieces.is_file() and any(pieces.parent.glob("tokenizer.model.*"))
    return {"vocab_file": str(pieces)} if ambiguous and not pieces.with_suffix(".json").exists() else {}


def _save(folder: str, out: str, add_tokens: list[str]) -> None:
    from transformers import AutoTokenizer

    options = {"mistral_format": False} if (Path(folder) / "tekken.json").exists() else vocabulary_option(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False, **options)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"{type(tokenizer).__name__} has no tokenizer.json")
    known = tokenizer.get_vocab()
    tokenizer.add_tokens(add_tokens, special_tokens=True)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(Path(out) / "files")
    facts = {
        "variables": {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
        "added_ids": [tokenizer.convert_tokens_to_ids(token) for token in add_tokens if token not in known],
    }
    (Path(out) / "facts.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]
    sys.exit(resolve(sys.argv[1], sys.argv[2], json.loads(sys.argv[3])))
