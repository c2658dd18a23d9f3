"""What a caller gives as media, and the files that stand for it while it is in use."""

import os
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

import numpy as np
import torch
from PIL import Image

from magus.api.in_memory import Array, content_of, is_sound
from magus_engines.errors import MagusError
from magus_engines.storage.cache import file_digest
from magus_runtime.index.store import IndexStore
from magus_runtime.media import MediaPath, Picture

_Bytes = bytes | bytearray | memoryview
Media = (
    MediaPath | _Bytes | IO[bytes] | Image.Image | Picture | Array
    | tuple[Array, int] | tuple[int, Array]
)  # fmt: skip


@dataclass(frozen=True)
class File:
    given: str
    absolute: Path

    @property
    def name(self) -> str:
        """As it was given, unless the current folder has changed since."""
        return self.given if Path(self.given).absolute() == self.absolute else str(self.absolute)


@dataclass(frozen=True)
class Blob:
    content: bytes = field(repr=False)


Attachment = File | Blob


def listed(media: Media | Iterable[Media] | None) -> list[object]:
    """From one, several or None."""
    is_one = isinstance(media, str | _Bytes | np.ndarray | torch.Tensor | Mapping)
    if is_one or is_sound(media) or hasattr(media, "read") or not isinstance(media, Iterable):
        return [] if media is None else [media]
    return list(media)


def attachment_of(media: object) -> Attachment:
    if not isinstance(media, str | os.PathLike):
        return Blob(content_of(media))
    given = os.path.expanduser(os.fsdecode(media))
    return File(given, Path(given).absolute())


def names_of(attachments: Sequence[Attachment]) -> dict[Attachment, str]:
    """What messages and evidence call them. One from memory goes by its place, from 1."""
    names: dict[Attachment, str] = {}
    for number, each in enumerate(attachments, 1):
        names.setdefault(each, each.name if isinstance(each, File) else f"<media {number}>")
    return names


class Staged:
    """Attachments as paths. Those from memory are there once they are written."""

    def __init__(self, names: dict[Attachment, str], folder: str, digests: set[str]) -> None:
        self.names, self._folder, self._digests = names, folder, digests

    def __getitem__(self, attachment: Attachment) -> str:
        return self._folder * isinstance(attachment, Blob) + self.names[attachment]

    def write(self) -> None:
        for blob in (each for each in self.names if isinstance(each, Blob)):
            (path := Path(self[blob])).write_bytes(blob.content)
            if not blob.content.startswith(b"BM"):  # a picture gets no index
                self._digests.add(file_digest(path))

    def unstaged(self, text: str) -> str:
        """With their names in place of those paths."""
        return text.replace(self._folder, "")


class Scratch:
    """Media from memory is a file during its call, and keeps its indexes for follow-ups."""

    def __init__(self) -> None:
        self._digests: set[str] = set()

    @contextmanager
    def staging(self, attachments: Sequence[Attachment]) -> Iterator[Staged]:
        names = names_of(attachments)
        if not any(isinstance(each, Blob) for each in names):
            yield Staged(names, "", self._digests)
            return
        with TemporaryDirectory(prefix="magus-") as root:
            # Named as what is sent inline to a server, so that its indexes are not the user's.
            (folder := Path(root, "uploads", f"scratch-{secrets.token_hex(12)}")).mkdir(
                parents=True
            )
            staged = Staged(names, f"{folder}/", self._digests)
            try:
                yield staged
            except MagusError as error:
                error.args = (staged.unstaged(str(error)),)
                raise

    def erase_indexes(self) -> None:
        if self._digests:
            store = IndexStore(0)
            for content, keys in store.claims.keys_by_content().items():
                for key in keys if content in self._digests else ():
                    store.erase_claimed(content, key)
