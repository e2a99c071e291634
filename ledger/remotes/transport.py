"""Access to a remote's files through fsspec: a directory, an object store, or a bundle in either."""

import os
import re
import threading
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.zip import ZipFileSystem

from ledger.errors import FormatError, IntegrityError, Refused, UsageError
from ledger.utils.content import CORE_COUNT
from ledger.utils.durable import sync_paths, write_file
from ledger.utils.paths import StrPath, resolve_path

MARKER, MANIFESTS, CHUNKS = "weightledger-remote", "manifests", "chunks"
MARKER_TEXT = b"A weightledger remote: `ledger clone` reads it.\n"
TRANSFER_COUNT = max(8, CORE_COUNT)
"""The number of requests in flight."""

StorageOptions = Mapping[str, Any] | None


class Transport:
    """The files under one URL. Every failure of the file system is an OSError that names the remote."""

    def __init__(self, filesystem: Any, root: str, url: str) -> None:
        self._filesystem, self._root = filesystem, root.rstrip("/")
        self.url = url
        """Without credentials, so that it can be printed."""

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise FileNotFoundError(f"{self.url}: not found: {error}") from error
        except zipfile.BadZipFile as error:
            raise IntegrityError(f"the bundle {self.url} is damaged: {error}") from None
        except Exception as error:  # Each backend has exception types of its own.
            raise OSError(f"{self.url}: {error or type(error).__name__}") from error

    def list_entries(self, directory: str = "") -> dict[str, int | None]:
        """The size of each regular file in `directory`, and None for any other entry. Empty if it is absent."""
        with self._translate_errors(), suppress(FileNotFoundError):
            self._filesystem.invalidate_cache()
            entries = self._filesystem.ls(f"{self._root}/{directory}".rstrip("/"), detail=True)
            sizes = {
                entry["name"].rstrip("/").rpartition("/")[2]: entry["size"] if entry["type"] == "file" else None
                for entry in entries
                if entry["name"].rstrip("/") != self._root
            }
            return {name: size for name, size in sizes.items() if not name.startswith(".")}
        return {}

    def read_range(self, path: str, start: int, size: int) -> bytes:
        with self._translate_errors():
            data: bytes = self._filesystem.cat_file(f"{self._root}/{path}", start=start, end=start + size)
        if len(data) != size:
            raise IntegrityError(f"{path} on the remote {self.url} doesn't have its listed size")
        return data

    def write_file(self, path: str, data: bytes, *, exclusive: bool = False) -> None:
        """With `exclusive`, raise OSError if `path` exists."""
        with self._translate_errors():
            self._write_file(path, data, exclusive)

    def _write_file(self, path: str, data: bytes, exclusive: bool) -> None:
        self._filesystem.pipe_file(f"{self._root}/{path}", data, mode="create" if exclusive else "overwrite")

    def prepare_for_push(self) -> None:
        """Create the remote if it is absent.

        Raises:
            Refused: The server ignores exclusive writes, so that racing pushes would overwrite each other.
        """
        self._create_directories()
        if MARKER not in self.list_entries():
            self.create_file(MARKER, MARKER_TEXT)
        try:
            self.write_file(MARKER, MARKER_TEXT, exclusive=True)
        except OSError:
            return
        raise Refused(f"{self.url} ignores conditional writes (If-None-Match), so racing pushes would lose records")

    def _create_directories(self) -> None:
        # The asynchronous file systems are object stores, where this would create a mistyped bucket.
        for name in () if self._filesystem.async_impl else (MANIFESTS, CHUNKS):
            with self._translate_errors():
                self._filesystem.makedirs(f"{self._root}/{name}", exist_ok=True)

    def create_file(self, path: str, data: bytes) -> bool:
        """Write `path` unless it exists. Returns whether it now holds `data`."""
        try:
            self.write_file(path, data, exclusive=True)
        except OSError:
            # Servers differ in how they report a conflict, and a retried request conflicts with its own first try.
            directory, _, name = path.rpartition("/")
            if (size := self.list_entries(directory).get(name)) is None:
                raise
            return size == len(data) and self.read_range(path, 0, size) == data
        return True


class DirectoryTransport(Transport):
    """fsspec's local writes are neither atomic nor synced."""

    def _write_file(self, path: str, data: bytes, exclusive: bool) -> None:
        write_file(Path(self._root, path), [data], overwrite=not exclusive)

    def _create_directories(self) -> None:
        super()._create_directories()
        sync_paths(Path(self._root), Path(self._root).parent)


class BundleWriter(Transport):
    """A new remote inside an uncompressed ZIP archive."""

    def __init__(self, archive: zipfile.ZipFile, url: str) -> None:
        super().__init__(None, "", url)
        self._archive, self._lock = archive, threading.Lock()

    def list_entries(self, directory: str = "") -> dict[str, int | None]:
        return {}

    def _write_file(self, path: str, data: bytes, exclusive: bool) -> None:
        with self._lock:
            self._archive.writestr(path, data)

    def prepare_for_push(self) -> None:
        self.write_file(MARKER, MARKER_TEXT)


def find_local_path(url: StrPath) -> Path | None:
    """The resolved path that `url` names, or None if it isn't on this machine."""
    text = os.fspath(url)
    if not text:
        raise UsageError("url is empty: give a path, or a URL such as s3://bucket/model")
    if "://" in text and not text.startswith(("file://", "local://")):
        return None
    return resolve_path(os.path.expanduser(re.sub("^(file|local)://", "", text)))


@contextmanager
def open_transport(url: StrPath, storage_options: StorageOptions, *, writing: bool = False) -> Iterator[Transport]:
    """Open a remote, which may be absent, or for reading a bundle.

    Raises:
        UsageError: fsspec can't open `url`, or it holds something other than a remote.
    """
    if (path := find_local_path(url)) is not None:
        filesystem, root = LocalFileSystem(), str(path)
        transport: Transport = DirectoryTransport(filesystem, root, root)
    else:
        name = re.sub(r"(?<=://)[^/]*@|\?.*", "", os.fspath(url)).rstrip("/")
        try:
            filesystem, root = fsspec.url_to_fs(os.fspath(url), **(storage_options or {}))
        except ImportError as error:
            advice = "install weightledger[s3]" if name.startswith("s3") else error
            raise UsageError(f"can't open {name}: {advice}") from None
        except (ValueError, TypeError) as error:
            raise UsageError(f"can't open {name}: {error}") from None
        except Exception as error:  # Some backends connect when they are constructed.
            raise OSError(f"{name}: {error}") from error
        transport = Transport(filesystem, root, name)
    with ExitStack() as stack:
        with transport._translate_errors():
            is_bundle = filesystem.isfile(root)
            file = stack.enter_context(filesystem.open(root, "rb")) if is_bundle and not writing else None
        if is_bundle and writing:
            raise UsageError(f"{transport.url} is a file, which takes no push: `ledger bundle` writes a new bundle")
        if file is not None:
            try:
                archive = ZipFileSystem(file)
            except (zipfile.BadZipFile, NotImplementedError, ValueError):
                raise FormatError(f"{transport.url} isn't a weightledger bundle, or it was truncated") from None
            transport = Transport(archive, "", transport.url)
        names = transport.list_entries().keys()
        if MARKER not in names and names - {MANIFESTS, CHUNKS}:
            raise FormatError(
                f"{transport.url} holds other files, and isn't a remote: `ledger push` creates one in an empty location"
            )
        yield transport
