"""This module words the refusals and errors that several containers share."""

from raysft.errors import RaysftError, Reject, Skip
from raysft.recipe.reading import Limits


def not_utf8(error: UnicodeDecodeError) -> Reject:
    return Reject(
        "invalid_encoding",
        f"byte 0x{error.object[error.start]:02x} is not UTF-8. "
        "Save the file as UTF-8, or name its encoding in a --recipe, as in `encoding: cp1252`.",
    )


def too_large(limits: Limits) -> Reject:
    return Reject(
        "too_large", f"the record has more than {limits.record_bytes:,} bytes. `limits.record_bytes` allows more."
    )


def unreadable_value(error: Exception) -> Reject:
    return Reject("invalid_row", f"a value cannot be read: {error}.")


def comment_line() -> Skip:
    return Skip("comment", "the line is a comment or a code fence.")


def too_large_unpacked(name: str, limits: Limits, remedy: str) -> RaysftError:
    return RaysftError(
        f"{name} unpacks to more than {limits.unpacked_bytes:,} bytes. {remedy}, or raise `limits.unpacked_bytes`."
    )
