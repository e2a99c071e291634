"""Byte ranges that are read a block at a time, so that no tensor has to fit in memory."""

import hashlib
import os
import tempfile
import threading
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ledger.errors import IntegrityError
from ledger.utils.progress import track_progress

Buffer = bytes | bytearray | memoryview

BLOCK_SIZE = 1 << 20
SMALL_SIZE = 4096
"""Up to this size, the calls that handle a range cost more than its bytes, so such ranges are handled in bulk."""
MIN_BULK_COUNT = 64
CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
READ_ERRORS = (IntegrityError, FileNotFoundError, NotADirectoryError, IsADirectoryError)
_THREAD_PREFIX = "ledger-worker"
_MIN_NESTED_ITEMS = 8


def map_parallel[T, R](
    function: Callable[[T], R], items: Sequence[T], max_pending: int = 1024, worker_count: int = CORE_COUNT
) -> Generator[R, None, None]:
    """`map` on all cores, with at most `max_pending` unread results. No work outlives the iterator."""
    # A worker's siblings keep the cores busy, so threads of its own pay only for a long job.
    if worker_count == 1 or len(items) < (
        _MIN_NESTED_ITEMS if threading.current_thread().name.startswith(_THREAD_PREFIX) else 2
    ):
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(worker_count, _THREAD_PREFIX)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= max_pending:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_with_progress[T, R](
    description: str,
    function: Callable[[T], R],
    items: Sequence[T],
    size: Callable[[T], int],
    worker_count: int = CORE_COUNT,
) -> list[R]:
    """`map_parallel` with a progress bar, for work that is measured in bytes. Small items share a task."""
    batches: list[list[T]] = []
    remaining_bytes = 0
    for item in items:
        if remaining_bytes <= 0:
            batches.append([])
            remaining_bytes = BLOCK_SIZE
        batches[-1].append(item)
        remaining_bytes -= max(size(item), BLOCK_SIZE // 256)
    results: list[R] = []
    total_size = sum(map(size, items))
    # Threads that work on small items only contend for the interpreter.
    worker_count = worker_count if total_size > 4 * SMALL_SIZE * len(items) else 1
    batch_results = map_parallel(lambda batch: list(map(function, batch)), batches, worker_count=worker_count)
    with track_progress(description, total_size, "B") as advance, closing(batch_results):
        for batch, completed in zip(batches, batch_results, strict=True):
            results += completed
            advance(sum(map(size, batch)))
    return results


def write_at(fd: int, data: Buffer, offset: int) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(fd, view, offset)
        view, offset = view[written:], offset + written


class Content(ABC):
    """`size` bytes with random access. They are unverified: compare `compute_digest()` before use."""

    size: int

    @property
    def is_private(self) -> bool:
        """Whether the bytes are in a spool, where no other process can move or change them."""
        return False

    @abstractmethod
    def read(self, offset: int, count: int) -> Buffer:
        """Return `count` bytes from `offset`. May be called from several threads."""

    def get_range(self, offset: int, size: int) -> "Content":
        return _Range(self, offset, size)

    def map_blocks[R](self, function: Callable[[int, int], R]) -> Iterator[R]:
        """`function(offset, count)` for each block, in order."""
        if self.size <= BLOCK_SIZE:
            return iter([function(0, self.size)] if self.size else [])
        offsets = range(0, self.size, BLOCK_SIZE)
        return map_parallel(
            lambda offset: function(offset, min(BLOCK_SIZE, self.size - offset)), offsets, 2 * CORE_COUNT
        )

    def iter_blocks(self) -> Iterator[Buffer]:
        return self.map_blocks(self.read)

    def compute_digest(self) -> str:
        hasher = hashlib.sha256()
        for block in self.iter_blocks():
            hasher.update(block)
        return hasher.hexdigest()

    def read_all(self) -> bytearray:
        data = bytearray()
        for block in self.iter_blocks():
            data += block
        return data

    def copy_to(self, fd: int, offset: int) -> None:
        for block in self.iter_blocks():
            write_at(fd, block, offset)
            offset += len(block)


@dataclass
class _Range(Content):
    parent: Content
    start: int
    size: int

    def read(self, offset: int, count: int) -> Buffer:
        return self.parent.read(self.start + offset, count)


class Bytes(Content):
    def __init__(self, data: Buffer) -> None:
        self._data = memoryview(data)
        self.size = len(self._data)

    def read(self, offset: int, count: int) -> Buffer:
        return self._data[offset : offset + count]

    def iter_blocks(self) -> Iterator[Buffer]:
        yield self._data


@dataclass
class FileRange(Content):
    """Part of a file. A path is open only while it is read, so thousands of ranges hold no descriptor."""

    file: Path | int
    start: int
    size: int

    @property
    def is_private(self) -> bool:
        return isinstance(self.file, int)

    def _open(self) -> int:
        """A descriptor that the caller closes."""
        if isinstance(self.file, int):
            return os.dup(self.file)
        try:
            return os.open(self.file, os.O_RDONLY | os.O_NONBLOCK)  # A pipe at a file's path must fail, not hang.
        except BlockingIOError:  # A writer holds a lease on it, and won't for long.
            return os.open(self.file, os.O_RDONLY)

    def _read(self, fd: int, offset: int, count: int) -> bytes:
        data = os.pread(fd, count, self.start + offset)
        if len(data) != count:
            raise IntegrityError(f"{self.file} ends early")
        return data

    def read(self, offset: int, count: int) -> Buffer:
        fd = self._open()
        try:
            return self._read(fd, offset, count)
        finally:
            os.close(fd)

    def iter_blocks(self) -> Iterator[Buffer]:
        fd = self._open()
        try:
            for offset in range(0, self.size, BLOCK_SIZE):
                yield self._read(fd, offset, min(BLOCK_SIZE, self.size - offset))
        finally:
            os.close(fd)

    def get_range(self, offset: int, size: int) -> "FileRange":
        return FileRange(self.file, self.start + offset, size)

    def copy_to(self, fd: int, offset: int) -> None:
        if not self.size:
            return
        completed, source = 0, self._open()
        try:
            # The kernel's copy shares blocks where the file system can. It is Linux's, and fails across file systems.
            with suppress(AttributeError, OSError):
                while completed < self.size and (
                    count := os.copy_file_range(
                        source, fd, self.size - completed, self.start + completed, offset + completed
                    )
                ):
                    completed += count
        finally:
            os.close(source)
        if completed < self.size:
            Content.copy_to(self.get_range(completed, self.size - completed), fd, offset + completed)


def get_file_range(path: Path) -> FileRange:
    return FileRange(path, 0, path.stat().st_size)


def iter_small_ranges[K](contents: Mapping[K, Content], limit: int = SMALL_SIZE) -> Iterator[tuple[K, bytes]]:
    """The bytes of each small range of a file or of memory, opening each file once. The others are left out."""
    by_file: dict[Path | int, list[tuple[K, FileRange]]] = defaultdict(list)
    for key, content in contents.items():
        if content.size <= limit and type(content) is FileRange:
            by_file[content.file].append((key, content))
        elif content.size <= limit and type(content) is Bytes:
            yield key, bytes(content.read(0, content.size))
    for ranges in by_file.values():
        with suppress(*READ_ERRORS):
            fd = ranges[0][1]._open()
            try:
                yield from ((key, part._read(fd, 0, part.size)) for key, part in ranges)
            finally:
                os.close(fd)


def read_small_verified(contents: Mapping[str, Content]) -> dict[str, bytes]:
    """The bytes of those `iter_small_ranges` that hash to their key."""
    return {digest: data for digest, data in iter_small_ranges(contents) if hashlib.sha256(data).hexdigest() == digest}


def compute_digests(contents: Sequence[Content]) -> list[str]:
    """The digest of each, on all cores. The largest go first, so that the cores finish together."""
    digests = {index: hashlib.sha256(data).hexdigest() for index, data in iter_small_ranges(dict(enumerate(contents)))}
    order = sorted((i for i in range(len(contents)) if i not in digests), key=lambda index: -contents[index].size)
    large = map_with_progress("Hashing", Content.compute_digest, [contents[i] for i in order], lambda part: part.size)
    digests.update(zip(order, large, strict=True))
    return [digests[index] for index in range(len(contents))]


def find_verified(candidates: Iterable[Content], digest: str) -> Content | None:
    """The first candidate that hashes to `digest`."""
    for content in candidates:
        with suppress(*READ_ERRORS):
            if content.compute_digest() == digest:
                return content
    return None


def read_verified(candidates: Iterable[Content], digest: str) -> bytearray | None:
    """The bytes of the first candidate that hashes to `digest`, from the reading that was hashed."""
    for content in candidates:
        with suppress(*READ_ERRORS):
            if hashlib.sha256(data := content.read_all()).hexdigest() == digest:
                return data
    return None


def copy_verified(candidates: Iterable[Content], digest: str, target: FileRange) -> bool:
    """Fill `target`, a range of an open file, from the first candidate that reads back as `digest`."""
    assert isinstance(target.file, int)
    for content in candidates:
        with suppress(*READ_ERRORS):
            if content.size == target.size:
                content.copy_to(target.file, target.start)
                if target.compute_digest() == digest:
                    return True
    return False


class Spool:
    """Scratch space in a file without a name, so that not even a crash leaves it behind."""

    def __init__(self, directory: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        self.fd, self._end = self._file.fileno(), 0
        self._lock = threading.Lock()

    def reserve(self, size: int) -> FileRange:
        with self._lock:
            self._end += size
            return FileRange(self.fd, self._end - size, size)

    def add(self, content: Content) -> FileRange:
        reserved = self.reserve(content.size)
        content.copy_to(self.fd, reserved.start)
        return reserved

    def close(self) -> None:
        self._file.close()


@contextmanager
def materialize_content(content: Content, directory: Path) -> Iterator[Content]:
    """Yield `content` in a form that is cheap to read again: in memory, or if it is large in a spool in `directory`."""
    if isinstance(content, FileRange | Bytes):
        yield content
    elif content.size <= 16 * BLOCK_SIZE:
        yield Bytes(content.read_all())
    else:
        with closing(Spool(directory)) as spool:
            yield spool.add(content)
