"""The recipe's `train:` block."""

from raysft.recipe.section import Section


class TrainOptions(Section):
    out: str | None = None
    """The run's folder."""
