"""Say what an export's tokenizer folder holds, and what the user must do to serve the model as it was trained.

The command's summary and the data card say the same.
"""

import shlex

from raysft.console import counted
from raysft.interop.exports.job import ExportJob
from raysft.interop.exports.tokenizer import TEMPLATE
from raysft.store.served_tokenizer import chat_sources

MAKE_MODEL = "make_model.py"


def tokenizer_contents(job: ExportJob) -> str:
    """Return words for what the tokenizer folder holds."""
    tokenizer = job.tokenizer
    if tokenizer.mistral_file:
        return "mistral-common's tokenizer, with no Jinja template"
    parts = ["the tokenizer"]
    if tokenizer.added_tokens:
        parts.append(counted(tokenizer.added_tokens, "added token"))
    if tokenizer.new_eos:
        parts.append("the end-of-turn token as its EOS")
    if len(tokenizer.templates) > 1:
        parts.append(f"{TEMPLATE} and a template for tool use")
    elif tokenizer.templates:
        parts.append(TEMPLATE)
    else:
        parts.append("no Jinja template")
    return ", ".join(parts)


def serving_notes(job: ExportJob) -> list[str]:
    """Return what the user must do, besides giving the trainer its lines, to serve the model as it was trained."""
    tokenizer = job.tokenizer
    notes = []
    if tokenizer.mistral_file:
        notes.append(
            f"{job.trainer.title} uses the model's own tokenizer, whose Jinja template may differ from mistral-common. "
            f"Copy {tokenizer.mistral_file} into the trained model's folder, and serve it with mistral-common."
        )
    if job.store.manifest.recipe.get("chat_template") == "steerlm":
        notes.append("No Jinja template writes SteerLM's layout. Send the trained model plain text in that layout.")
    if tokenizer.added_tokens:
        notes.append("With LoRA, train the embeddings and the output layer too, or the added tokens are not learned.")
    if tokenizer.per_request_variables:
        notes.append(
            "These template variables differ among the sources or hold a secret, so pass them with each request: "
            f"{', '.join(tokenizer.per_request_variables)}."
        )
    if any(source.get("system") for source in chat_sources(job.store)):
        notes.append("The template does not add a source's `system` prompt, so send that with each request.")
    return notes


def start_model_reason(job: ExportJob) -> str:
    return (
        f"{job.trainer.title}'s settings cannot give a model all of this tokenizer, so the lines name a copy of the "
        "model that has it. Make that first, in the folder where you will train:"
    )


def start_model_command(job: ExportJob, folder: str, model: str) -> str:
    words = ["python", f"{folder}/{MAKE_MODEL}"]
    if job.store.model_revision:
        words += ["--revision", job.store.model_revision]
    return shlex.join([*words, model, str(job.start_model)])
