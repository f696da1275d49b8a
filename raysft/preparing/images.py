"""Read the images that a split's records refer to, and copy into the store those that its samples use.

In a chat's text, a mark stands for each image. This step replaces each reference with the image that it leads to, and
each mark with one that is named by the image's content.
"""

import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

from raysft import files
from raysft.curation.steps import Step
from raysft.errors import Reject
from raysft.images.fetching import download, from_data_uri, is_on_the_web, read_file
from raysft.images.header import describe_image
from raysft.images.originals import Original
from raysft.images.placement import check_placement
from raysft.images.places import MARK, image_file, mark_of
from raysft.images.reach import Reach, image_label
from raysft.preparing.image_stamps import StampsByDataFile, reach_of, save_stamps, stamp_of
from raysft.preparing.plan import Job
from raysft.recipe.source import Source
from raysft.samples.images import no_processor
from raysft.tokenizing.model_files import ModelFiles
from raysft.types import Chat, Entry, Sample

_READERS = 16
_last_checked_model: ModelFiles | None = None
"""Checking that a model's images can be placed may take seconds, so a process remembers the last that passed."""

Reference = str | bytes
"""This is an image as a record gives it: a path, a URL, a data URI or bytes."""


class _Request(NamedTuple):
    data_file: str
    """A relative path starts from the folder of the file that names it."""
    reference: Reference


class SplitImages:
    """This handles the images of one pass over a split. Only those that are being read or stored are in memory."""

    def __init__(self, job: Job, source: Source) -> None:
        self._job = job
        self._source = source
        self._reaches: dict[str, Reach] = {}
        self._stamps: StampsByDataFile = {}
        self._images: dict[_Request, Original | Reject] = {}
        self._stored_names: set[str] = set()
        self._download_folder = ""
        """Remote images wait here, so that storing one does not fetch it again."""

    @property
    def step(self) -> Step:
        # The step is not cached: the cycle would keep this object, and its downloads, beyond the end of the pass.
        return Step("images", self._read_images)

    def store(self, chat: Chat, samples: Sequence[Sample]) -> None:
        """Copy the chat's images that these samples use into the store, if the run has one."""
        folder = self._job.folder
        if not folder.location:
            return
        used_names = {span.image.name for sample in samples for span in sample.images}
        for image in (chat.images or {}).values():
            if image.name not in used_names or image.name in self._stored_names:
                continue
            self._stored_names.add(image.name)
            file = image_file(image.name)
            if self._job.recipe.overwrite or folder.size(file) != image.size:
                folder.write(file, image.data)

    def save_stamps(self, split: str) -> None:
        """Save the stamps of the image files that were read. Call this before saving anything made from them."""
        if self._stamps:
            save_stamps(self._job, self._source, split, self._stamps)

    def delete_downloads(self) -> None:
        """Delete the downloads now. Otherwise they go when this object is collected."""
        if self._download_folder:
            shutil.rmtree(self._download_folder, ignore_errors=True)

    def _read_images(self, entries: list[Entry]) -> list[Any]:
        requests: set[_Request] = set()
        for data_file, _, record in entries:
            if isinstance(record, Chat) and record.images:
                requests.update(_Request(data_file, reference) for reference in record.images.values())
        if not requests:
            return [entry.record for entry in entries]

        _check_model(self._job.model)
        if not self._download_folder:
            self._download_folder = tempfile.mkdtemp(prefix="raysft-images-")
            weakref.finalize(self, shutil.rmtree, self._download_folder, ignore_errors=True)
        for data_file in {request.data_file for request in requests} - self._reaches.keys():
            self._reaches[data_file] = reach_of(self._job, self._source, data_file)
            self._stamps[data_file] = {}

        unread = list(requests - self._images.keys())
        with ThreadPoolExecutor(_READERS) as pool:
            self._images.update(zip(unread, pool.map(self._read_image, unread), strict=True))
        return [self._with_images(entry) for entry in entries]

    def _read_image(self, request: _Request) -> Original | Reject:
        model = self._job.model
        if model and not model.processor:
            return no_processor(model.name)
        try:
            data, origin = self._fetch(request)
            image = describe_image(data, image_label(request.reference), self._job.recipe.images)
        except Reject as refusal:
            return Reject(refusal.reason, refusal.detail)  # a copy, since the refusal's traceback holds the bytes
        if isinstance(origin, str) and files.is_url(origin):
            origin = os.path.join(self._download_folder, image.name)
            files.write_bytes(origin, data)
        return Original(image.name, image.width, image.height, len(data), origin)

    def _fetch(self, request: _Request) -> tuple[bytes, Reference]:
        """Return an image's bytes, and where they can be read again. A file is stamped as it is read."""
        data_file, reference = request
        if isinstance(reference, bytes):
            return reference, reference
        if reference.startswith("data:"):
            return from_data_uri(reference), reference
        if is_on_the_web(reference):
            return download(reference, self._job.recipe.images.fetch), reference
        try:
            location = self._reaches[data_file].location(reference)
        except Reject as refusal:
            self._stamps[data_file][reference] = refusal.reason
            raise
        info = files.info(location)
        self._stamps[data_file][reference] = stamp_of(info)
        return read_file(location, info, reference), location

    def _with_images(self, entry: Entry) -> Any:
        """Return the record with its images and their new marks, or the refusal of its first bad image."""
        chat = entry.record
        if not (isinstance(chat, Chat) and chat.images):
            return chat
        new_marks = {}
        images = {}
        for old_mark, reference in chat.images.items():
            image = self._images[_Request(entry.source, reference)]
            if isinstance(image, Reject):
                return image
            new_mark = mark_of(image.name)
            new_marks[old_mark] = new_mark
            images[new_mark] = image
        messages = [
            replace(message, content=MARK.sub(lambda match: new_marks.get(match[0], match[0]), message.content))
            for message in chat.messages
        ]
        return replace(chat, messages=messages, images=images)


def _check_model(model: ModelFiles | None) -> None:
    """Raise if the model's images cannot be placed.

    The driver gets here when it looks at each source's first records, so this fails before any task has started.
    """
    global _last_checked_model
    if model and model.processor and model != _last_checked_model:
        check_placement(model.name, model.processor, model.files)
        _last_checked_model = model
