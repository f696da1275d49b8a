"""raysft's exceptions.

A `RaysftError` ends the command. A `Reject` or a `Skip` leaves out one record, and the run goes on: either is called
the record's refusal.
"""


class RaysftError(Exception):
    """The data or the run failed. The message gives the cause and the remedy; the command exits with 1.

    Example:
        try:
            raysft.open_store("store")
        except raysft.RaysftError as error:
            print(error)
    """


class UsageError(RaysftError):
    """The command or the recipe is wrong; the command exits with 2."""


class Reject(Exception):
    """A record is malformed. `reason` is a stable code, and `detail` gives the cause and the remedy."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"


class Skip(Reject):
    """A record is well formed, but has nothing to train."""


def unexpected(error: Exception) -> Reject:
    """Return the refusal of a record on which raysft's own code failed, so that one record cannot end a run."""
    if isinstance(error, RecursionError):
        return Reject("too_deep", "its values nest too deep to be read. Flatten them, or remove the record.")
    cause = f"{type(error).__name__}: {error!s:.200}"
    return Reject("internal_error", f"raysft failed on it ({cause}). Remove the record, and please report this.")
