"""What the collator puts under `labels` where a loss that shifts them by one token would train the wrong thing."""

from typing import Any, NoReturn

from raysft.errors import RaysftError

# What a batch may hold that `labels` cannot express. Each completes the sentence "this batch holds ...".
TREES = "token trees, where a token does not always follow the one before it"
WEIGHTS = "loss weights other than 1"
SLICES = "a slice of each pack"
GROUPS = "groups of scored answers, of which some are not to be imitated"


class NoLabels:
    """This object takes the place of the `labels` tensor. Any use of it raises an error that gives the remedy."""

    def __init__(self, holds: str) -> None:
        self.holds = holds

    def refuse(self, *args: Any) -> NoReturn:
        remedy = "from raysft.sample_logprobs" if self.holds == GROUPS else "with raysft.loss"
        raise RaysftError(
            f"this batch holds {self.holds}, and `labels` cannot express that. "
            f"Compute the loss {remedy}(model, batch), or use raysft.StoreTrainer."
        )

    __getitem__ = __ne__ = __eq__ = __array__ = refuse  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        # pickle and DataLoader look for these attributes, and that is no use of the labels.
        if name.startswith("_") or name in ("holds", "pin_memory"):
            raise AttributeError(name)
        self.refuse()

    def to(self, *args: Any, **kwargs: Any) -> "NoLabels":
        """Let a trainer move the whole batch to a device."""
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        for argument in (*args, *(kwargs or {}).values()):
            if isinstance(argument, cls):
                argument.refuse()
        cls(f"{TREES}, or {WEIGHTS}").refuse()  # the labels are inside one of the arguments, such as a list
