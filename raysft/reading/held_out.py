"""This module tells test and validation files by their names, so that a folder's held-out data is not trained on."""

import os
import re

_HELD_OUT = r"(tests?|testing|val|valid|validation|evals?|evaluation|dev|held[_-]?out|hold[_-]?out)"
_NAMED_HELD_OUT = re.compile(rf"(^|[/_.=-]){_HELD_OUT}(set|data)?\d*([/_.-]|$)", re.IGNORECASE)
_ONLY_HELD_OUT = re.compile(rf"(^|[/=]){_HELD_OUT}[_-]?(set|data|split)?(\d|[_-]|of)*[/.]", re.IGNORECASE)
_TRAIN = re.compile(r"(^|[/_.=-])train(ing)?(set|data)?\d*([/_.-]|$)", re.IGNORECASE)


def held_out_files(names: list[str], is_folder: bool) -> set[str]:
    """Return the names that stand for test or validation data. The names are relative to a folder or a glob.

    Beside a file that is named for training, any such word in a name counts. Otherwise only a whole name does, and only
    in a folder: `unit_test_answers.jsonl` is then training data, and `test.jsonl` is not.
    """
    if any(_TRAIN.search(name) for name in names):
        return {name for name in names if _NAMED_HELD_OUT.search(name) and not _TRAIN.search(os.path.basename(name))}
    if is_folder:
        return {name for name in names if _ONLY_HELD_OUT.search(name)}
    return set()
