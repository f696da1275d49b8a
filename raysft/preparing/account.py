"""An account is what a finished run adds up to. `prepare` and `validate` both ask it whether the run passes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from raysft.accounting.funnel import reaching_take
from raysft.accounting.tally import Tally, add_tallies, length_to_keep
from raysft.accounting.verdicts import too_much_lost
from raysft.formats.unread import first_doubt
from raysft.preparing.plan import Job
from raysft.store.manifest import Shard, totals
from raysft.store.summary import reason_lines
from raysft.store.work import Receipt

_REASONS_SHOWN = 5


@dataclass(frozen=True)
class Account:
    job: Job
    receipts: list[tuple[str, Receipt]]
    """Each split's source name and receipt, in the order of the input."""
    overlap: dict[str, Any]
    """What the searches across splits found, in the form that `find_duplicates` returns."""
    tokenized_any: bool
    """Whether any split had to be tokenized, because no earlier run had finished it."""
    work_files: set[str]
    """The work files that the next run may use."""

    @cached_property
    def shards(self) -> list[Shard]:
        return [shard for _, receipt in self.receipts for shard in receipt.shards]

    @cached_property
    def tallies(self) -> dict[str, Tally]:
        """The tally of each source, by its name."""
        tallies = {source.name: Tally() for source in self.job.recipe.all_sources}
        for source_name, receipt in self.receipts:
            tallies[source_name].add(receipt.tally)
        return tallies

    @cached_property
    def total_tally(self) -> Tally:
        """The tally of all sources together."""
        return add_tallies(self.tallies.values())

    @property
    def curation(self) -> dict[str, Any]:
        """It has `benchmarks`, with how much of each was found, and some `pairs` of a record and what it resembles."""
        return dict(self.overlap.get("curation", {"benchmarks": [], "pairs": []}))

    def size(self, side: str | None = None, source: str | None = None) -> dict[str, int]:
        """Count the `samples`, `packs`, `tokens` and `trained_tokens`, of only one side or source if that is given."""
        shards = self.shards
        if side is not None:
            shards = [shard for shard in shards if shard.side == side]
        if source is not None:
            shards = [shard for shard in shards if shard.source == source]
        return totals(shards)

    def warnings(self) -> list[str]:
        recipe = self.job.recipe
        lines = []
        if self.job.model and recipe.eval_fraction and not self.size("eval")["packs"]:
            lines.append(f"--eval-fraction {recipe.eval_fraction} holds out no record. Raise it, or give --eval.")
        for source in recipe.all_sources:
            if not isinstance(source.take, int):
                continue
            reached = reaching_take(self.tallies[source.name])
            if source.take > reached:
                lines.append(f"{source.name}: `take` asks for {source.take:,} records, and only {reached:,} reach it.")
        return lines

    def failure(self) -> str | None:
        """Return the message that says why the run fails, or None if it passes."""
        return self._doubt() or self._too_many_rejects() or self._unusable_source() or self._all_held_out()

    def _doubt(self) -> str | None:
        recipe = self.job.recipe
        for source in recipe.all_sources:
            doubt = first_doubt(self.tallies[source.name], recipe.for_source(source).allow)
            if doubt:
                return doubt
        return None

    def _too_many_rejects(self) -> str | None:
        max_rejects = self.job.recipe.max_rejects
        rejected = self.total_tally.counts["rejected"]
        records = self.total_tally.counts["records"]
        if rejected <= max_rejects * records:
            return None
        headline = (
            f"{rejected:,} of {records:,} records ({rejected / records:.1%}) are malformed, and --max-rejects "
            f"allows {max_rejects:.1%}. Fix or remove those records, or raise --max-rejects."
        )
        return "\n  ".join([headline, *reason_lines(self.total_tally, _REASONS_SHOWN, "rejected")])

    def _unusable_source(self) -> str | None:
        recipe = self.job.recipe
        # A user who has set `overflow` has accepted what the length limit loses.
        accepted_reasons = [] if recipe.overflow == "turns" else ["too_long"]
        for name, tally in self.tallies.items():
            if not tally.counts["records"]:
                return f"{name} holds no records. Check the path, or leave this source out."
            if not tally.counts["kept"]:
                return _nothing_kept_message(name, tally)
            trained_tokens = self.size(source=name)["trained_tokens"]
            message = too_much_lost(name, tally, trained_tokens, recipe.max_lost, accepted_reasons)
            if message:
                return message
        return None

    def _all_held_out(self) -> str | None:
        if self.job.model and not self.size("train")["packs"]:
            return f"--eval-fraction {self.job.recipe.eval_fraction} holds out every record. Lower it, or add data."
        return None


def _nothing_kept_message(source_name: str, tally: Tally) -> str:
    headline = f"nothing of {source_name} can be trained: all its {tally.counts['records']:,} records are left out."
    if tally.reasons["skipped:too_long"]:
        length = length_to_keep(tally, 0)
        if length:
            power_of_two = 1 << (length - 1).bit_length()
            headline += f" --max-length {power_of_two} would hold 99% of the tokens that are too long."
    return "\n  ".join([headline, *reason_lines(tally, _REASONS_SHOWN)])
