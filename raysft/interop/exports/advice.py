"""Say what an export's tokenizer folder holds, and what the user must do to serve the model as it was trained.

The command's summary and the data card say the same.
"""

import shlex

from raysft.console import counted
from raysft.interop.exports.job import ExportJob
from raysft.interop.exports.tokenizer import TEMPLATE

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
    """Return what the trainer's lines cannot see to."""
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
    if tokenizer.unsettled_variables:
        notes.append(
            "These template variables differ among the sources or hold a secret, so pass them with each request: "
            f"{', '.join(tokenizer.unsettled_variables)}."
        )
    return notes


def start_model_reason(job: ExportJob) -> str:
    return (
        f"{job.trainer.title}'s settings cannot give a model all of this tokenizer, so the lines name a copy of the "
        "model that has it. Make that first, in the folder where you will train:"
    )


def start_model_command(folder: str, model: str, start_model: str) -> str:
    return shlex.join(["python", f"{folder}/{MAKE_MODEL}", model, start_model])
