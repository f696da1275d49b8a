"""Find the `raysft score` command that gives a store its table of records, and reuses the most of its scores."""

import os
from typing import Any

from raysft import files
from raysft.store.reader import Store
from raysft.store.score_files import UNNAMED_MODEL, PartName, ScoreFolder, list_score_folders
from raysft.store.scores import Wanted, find_scores, score_homes


def next_score_command(store: Store) -> list[str] | None:
    """Return the command's words, or None if no model is known that can score the store."""
    command = ["raysft", "score", files.redact(store.path)]
    folders = [folder for folder in _folders_of(store) if _can_score_again(store, folder)]
    if not folders:
        if store.manifest.tokenizer.added_ids or _has_lost_its_model(store):
            return None
        return [*command, "--ifd"]

    identity = max(folders, key=_rank).identity
    if identity["model"] != store.model:
        command += ["--model", identity["model"]]
    of_these_weights = [folder for folder in folders if folder.identity["weights"] == identity["weights"]]
    wanted = _most_reused(store, identity, of_these_weights)
    if wanted.top_k:
        command += ["--top-k", str(wanted.top_k)]
    if wanted.ifd:
        command.append("--ifd")
    return command


def _folders_of(store: Store) -> list[ScoreFolder]:
    """Return the store's own folders, and those in the cache, which all stores share, that have one of its shards."""
    folders = []
    for home in score_homes(store):
        for folder in list_score_folders(home):
            scored_keys = {part.key for part in _parts_newest_first([folder])}
            if home == store.path or not scored_keys.isdisjoint(folder.keys_of(store).values()):
                folders.append(folder)
    return folders


def _can_score_again(store: Store, folder: ScoreFolder) -> bool:
    model = folder.identity.get("model", UNNAMED_MODEL)
    if model == UNNAMED_MODEL or (os.path.isabs(model) and not os.path.isdir(model)):
        return False
    # `train` makes up the rows of added tokens that its reference lacks, and `score` refuses such a model.
    return _has_records(folder) or not store.manifest.tokenizer.added_ids


def _has_lost_its_model(store: Store) -> bool:
    was_a_folder = "folder" in store.manifest.statistics.get("model", {})
    return was_a_folder and not os.path.isdir(store.model)


def _has_records(folder: ScoreFolder) -> bool:
    """Return whether `raysft score` has saved a table of records in it, for any mix."""
    return any(name.startswith("records-") for name in folder.listing)


def _rank(folder: ScoreFolder) -> tuple[bool, int]:
    """The model of the last `raysft score` comes before one that only `train` used."""
    return _has_records(folder), max(file.modified_ns for file in folder.listing.values())


def _most_reused(store: Store, identity: dict[str, Any], folders: list[ScoreFolder]) -> Wanted:
    """Of the settings that the model has scored with, return the last that serve the most of the store's parts."""
    settings = dict.fromkeys(Wanted(part.top_k, part.ifd) for part in _parts_newest_first(folders))

    def reused_parts(wanted: Wanted) -> int:
        return len(find_scores(store, identity["model"], identity["weights"], wanted).parts)

    return max(settings, key=reused_parts, default=Wanted())


def _parts_newest_first(folders: list[ScoreFolder]) -> list[PartName]:
    saved = [(file.modified_ns, stem) for folder in folders for stem, file in folder.complete_files()]
    parts = [PartName.parse(stem) for _, stem in sorted(saved, reverse=True)]
    return [part for part in parts if part]
