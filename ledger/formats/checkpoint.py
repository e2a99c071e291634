"""A model directory as it is on disk: whether it can be tracked, its state, and the files that a loader reads."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ledger.core.paths import is_git_file, is_trackable
from ledger.core.segments import Blob, Segment, Tensor
from ledger.core.state import State
from ledger.errors import FormatError, UsageError
from ledger.formats.base import Header
from ledger.formats.directory_scan import list_files
from ledger.formats.gguf import require_complete_splits
from ledger.formats.ignore import IGNORE_FILE
from ledger.formats.loader_rules import FileReader, LoaderRules, is_index, is_rank_shard
from ledger.formats.registry import find_format, is_later_format, list_suffixes, read_header, select_primary_files
from ledger.utils.content import Content, FileRange, compute_digests, get_file_range
from ledger.utils.text import join_messages


@dataclass
class CheckpointListing:
    """A directory's files and headers, before any hashing."""

    directory: Path
    headers: dict[str, Header | None] = field(default_factory=dict)
    """Each readable file, with its header if it is in a checkpoint format."""
    problems: dict[str, str] = field(default_factory=dict)
    """Each path that can't be tracked, with the reason."""

    def read(self, path: str) -> bytes:
        return (self.directory / path).read_bytes()

    def match_recorded(self, recorded: State) -> "CheckpointListing":
        """Read as single blobs the files that `recorded` holds so, as format 1 did with GGUF files."""
        return self.keep_whole(list_whole_checkpoint_files(recorded))

    def keep_whole(self, paths: Iterable[str]) -> "CheckpointListing":
        """Read `paths` as single blobs, whether or not they have a valid header."""
        for path in paths:
            if path in self.headers or (path in self.problems and (self.directory / path).is_file()):
                self.headers[path] = None
                self.problems.pop(path, None)
        return self

    def require_trackable(self) -> "CheckpointListing":
        if self.problems:
            problems = join_messages(list(self.problems.values()), 5)
            raise FormatError(f"{problems}. List what isn't part of the model in {IGNORE_FILE}")
        check_loadable(self.headers, self.read)
        return self

    def scan(self) -> tuple[State, dict[str, Content]]:
        """Hash every byte. Returns the state, and where each digest's bytes are."""
        ranges: list[FileRange] = []
        for path, header in self.headers.items():
            file = get_file_range(self.directory / path)
            ranges.append(file.get_range(0, len(header.raw)) if header else file)
            ranges += (
                [file.get_range(location.start, location.size) for location in header.locations.values()]
                if header
                else []
            )
        digests = compute_digests(ranges)
        hashed = zip(digests, ranges, strict=True)
        segments: list[Segment] = []
        for path, header in self.headers.items():
            digest, blob = next(hashed)
            segments.append(Blob(path, blob.size, digest, header is not None))
            for name, location in header.locations.items() if header else ():
                segments.append(Tensor(path, name, location.dtype, location.shape, next(hashed)[0]))
        return State.from_segments(segments), dict(zip(digests, ranges, strict=True))


def list_whole_checkpoint_files(recorded: State) -> list[str]:
    """The files in a checkpoint format that `recorded` holds as single blobs."""
    return [path for path, file in recorded.files.items() if file.is_whole and is_later_format(path)]


def list_checkpoint(directory: Path) -> CheckpointListing:
    """List the files of `directory` and read their headers. Raises UsageError if it doesn't exist."""
    if not directory.is_dir():
        raise UsageError(f"there is no directory {directory}")
    return read_headers(directory, list_files(directory))


def read_headers(directory: Path, files: Mapping[str, bool]) -> CheckpointListing:
    """The listing of only these `files`, which map each path to whether it reads as a regular file."""
    listing = CheckpointListing(directory)
    for path, regular in files.items():
        try:
            if not regular:
                raise FormatError(f"{path} is a link to a directory, a broken link or a special file")
            if not is_trackable(path):
                raise FormatError(f"the name {path!r} is reserved or isn't UTF-8")
            file = get_file_range(directory / path)
            listing.headers[path] = read_header(file, file.size, path) if find_format(path) else None
        except FormatError as error:
            listing.problems[path] = str(error)
    return listing


def check_loadable(paths: Collection[str], read: FileReader) -> None:
    """Refuse a directory without trackable weights, or whose loader would read something that isn't tracked."""
    check_references(LoaderRules(paths, read))
    if weight_files := select_primary_files(paths):
        require_complete_splits(dict.fromkeys(weight_files))
        return
    if any(path.endswith((".bin", ".pt", ".pth", ".ckpt")) for path in paths):
        raise FormatError(
            "the weights are pickled (such as pytorch_model.bin), and weightledger never unpickles: "
            "convert them to safetensors, for example with transformers' save_pretrained"
        )
    raise FormatError("there are no weights here: no file ends in " + " or ".join(list_suffixes()))


def check_references(rules: LoaderRules) -> None:
    """Raise FormatError if a loader can be sent to bytes that aren't tracked, or to ambiguous weights."""
    for index in filter(is_index, rules.paths):
        _require_shards(rules, index)
    named = rules.references | {directory: "the root's config" for directory in rules.components if directory}
    for target, source in named.items():
        if not is_trackable(target) or is_git_file(target):
            raise FormatError(f"{source} sends a loader to {target}, which isn't a tracked file")
    for directory in rules.components:
        location = directory or "the root"
        if keys := rules.find_external_paths(directory):
            raise FormatError(
                f"tokenizer_config.json in {location} names untracked files with {', '.join(keys)}: "
                "save the tokenizer again with save_pretrained, or remove those keys"
            )
        if len(entries := rules.list_configured_entries(directory)) > 1:
            raise FormatError(
                f"configuration_files in {location} makes transformers_weights depend on the version of "
                f"transformers: {entries}. Give each config the same value"
            )
        files = _require_weight_files(rules, directory)
        shards = [path for path in files if is_rank_shard(path)]
        if shards and (others := [path for path in files if path not in shards]):
            raise FormatError(
                f"{shards[0]} makes transformers load a distributed checkpoint over {others[0]}: "
                "remove the shard-* files, or the consolidated weights"
            )


def _require_shards(rules: LoaderRules, index: str) -> None:
    shards = rules.list_shards(index)
    if escaping := [shard for shard in shards if not is_trackable(shard)]:
        raise FormatError(f"{index} names paths outside the tracked directory: {', '.join(escaping)}")
    if missing := [shard for shard in shards if shard not in rules.paths]:
        single = index.removesuffix(".index.json")
        advice = f". It is stale if {single} has the weights: remove {index}" if single in rules.paths else ""
        raise FormatError(f"{index} names shards that are missing: {', '.join(missing)}{advice}")


def _require_weight_files(rules: LoaderRules, directory: str) -> list[str]:
    files = rules.list_weight_files(directory)
    if missing := [path for path in files if path not in rules.paths]:
        source = rules.references.get(missing[0], "the config")
        raise FormatError(f"{source} takes the weights from {missing[0]}, which isn't a tracked file")
    return files


def list_loaded_weight_files(paths: Collection[str], read: FileReader) -> list[str]:
    """The files that transformers takes the weights from. If it would find none, those of the primary format."""
    files = _require_weight_files(LoaderRules(paths, read), "")
    return files or select_primary_files(paths)


def find_configured_weights(paths: Collection[str], read: FileReader) -> str | None:
    """The file that the config tells the loader to start from, if it names one."""
    return LoaderRules(paths, read).list_configured_entries()[0]
