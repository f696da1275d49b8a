"""`validate` does the work of `prepare`, but only counts the packs and writes nothing."""

from contextlib import ExitStack

from raysft.cluster.choosing import Executors
from raysft.preparing.account import Account
from raysft.preparing.plan import builder_of, file_units, make_job
from raysft.preparing.run import run_in_memory, with_datasets
from raysft.preparing.sinks import to_tally
from raysft.recipe.schema import Recipe


def validate(recipe: Recipe) -> tuple[Account, list[str]]:
    """Return the run's account and all its warnings. If the recipe has no model, records are only parsed."""
    units = file_units(recipe)
    job = make_job(recipe, units)
    model_warnings = builder_of(job).warnings() if job.model else []
    with ExitStack() as stack:
        executors = Executors(stack, recipe, prefer_here=True)
        units = with_datasets(units, recipe, executors)
        account = run_in_memory(job, units, executors).finish(to_tally, "Checking")
    return account, model_warnings + account.warnings()
