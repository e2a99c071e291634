"""What one record took from other models, adapters, patches and revisions.

Anyone may give a change any kind and details, so each form is recognised as a whole. Only names and digests are read
from the details, and no other value is copied.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PureWindowsPath

from ledger.core.derivations import list_parents
from ledger.core.records import INIT, Record
from ledger.core.segments import Json
from ledger.errors import ProvenanceError
from ledger.formats.adapters import BASE_DETAIL

_VERSIONED_NAME = re.compile(r"(.+)@([0-9a-f]{40}|[0-9a-f]{64})", re.DOTALL)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_CACHE_PATH = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})")


@dataclass(frozen=True)
class Origin:
    """A model, adapter or patch from outside this ledger.

    Attributes:
        type: `model`, `adapter` or `patch`.
        name: A Hub id, or a directory's name without its path.
        version: A Hub commit, or the digest of a record or patch. None for an untracked directory.
        digests: Pairs of a label and a SHA-256 digest that the record holds of it.
    """

    type: str
    name: str
    version: str | None = None
    digests: tuple[tuple[str, str], ...] = ()

    @property
    def is_on_hub(self) -> bool:
        """Whether `name` is a Hub id and `version` its commit."""
        return self.type != "patch" and len(self.version or "") == 40

    def to_json(self) -> Json:
        return {"type": self.type, "name": self.name, "version": self.version, "digests": dict(self.digests)}

    def __str__(self) -> str:
        return f"{self.name}@{self.version[:12]}" if self.version else self.name


@dataclass(frozen=True)
class Input:
    """An edge into a step.

    Attributes:
        role: `base`, `source`, `parent`, `adapter`, `donor` or `patch`.
        source: A revision of this ledger, or something outside it.
    """

    role: str
    source: Origin | int

    def to_json(self) -> Json:
        source = {"revision": self.source} if isinstance(self.source, int) else self.source.to_json()
        return {"role": self.role} | source


def parse_origin(text: str, origin_type: str = "model", **digests: str) -> Origin:
    """Split `name@version`. A path, which an adapter's config can hold, is reduced to its last component."""
    if cached := _HUB_CACHE_PATH.search(text):
        text = f"{cached[1].replace('--', '/')}@{cached[2]}"
    name, version = match.groups() if (match := _VERSIONED_NAME.fullmatch(text)) else (text, None)
    if not _HUB_ID.fullmatch(name):
        name = PureWindowsPath(name).name or "unnamed"  # That class splits at both separators.
    return Origin(origin_type, name, version, tuple(digests.items()))


def get_training_run(record: Record) -> str | None:
    """The name of the run, if the `Trainer` callback made `record`."""
    match record.details:
        case {"run": str(run), "step": int()} if record.kind in (INIT, "commit"):
            return run
    return None


def classify_record(record: Record) -> str:
    """The record's kind, or a more specific one: record 0 can be a merge, and a merge can be of an adapter."""
    match record.kind, record.details:
        case "init" | "merge", {"merge": dict(), "parents": list()}:
            return "merge"
        case "merge", {"adapter": {"origin": str()}}:
            return "adapter"
        case "init", {"base": str(), "donors": dict(), "steps": list()}:
            return "transplant"
        case "train", {"training": dict()}:
            return "fine-tune"
        case "apply", {"patch": str()}:
            return "patch"
    return record.kind if get_training_run(record) is None else "fine-tune"


def list_inputs(record: Record, numbers: Mapping[str, int]) -> list[Input]:
    """The inputs of `record`. An origin whose version is a digest in `numbers` is that revision of this ledger."""
    roles: dict[Origin | int, str] = {}
    for role, source in _iter_inputs(record):
        number = source if isinstance(source, int) else numbers.get(source.version or "")
        if number is None or 0 <= number < record.number:
            roles.setdefault(source if number is None else number, role)
    return [Input(role, source) for source, role in roles.items()]


def _iter_inputs(record: Record) -> Iterator[tuple[str, Origin | int]]:
    match record.details.get(BASE_DETAIL):
        case {"name": str(name), "config": str(config), "weights": str(weights)}:
            yield "base", parse_origin(name, config=config, fingerprint=weights)
    match classify_record(record), record.details:
        case "merge", {"merge": dict(merge_config), "parents": list(parents)}:
            yield from _iter_merge_parents(merge_config, [name for name in parents if isinstance(name, str)])
        case "adapter", {"adapter": {"origin": str(name), "config": str(config), "weights": str(weights)}}:
            yield "adapter", parse_origin(name, "adapter", config=config, weights=weights)
        case "transplant", {"base": str(base), "donors": dict(donors)}:
            if record.number == 0:  # In place, the base is the revision before.
                yield "base", parse_origin(base)
            yield from (("donor", parse_origin(name)) for name in donors.values() if isinstance(name, str))
        case "patch", {"patch": str(digest), "ledger": str(first_record), "key": str(key)}:
            yield "patch", Origin("patch", "patch", digest, (("ledger", first_record), ("key", key)))
        case "init", {"source": str(name)}:
            is_adapter = BASE_DETAIL in record.details
            yield ("adapter", parse_origin(name, "adapter")) if is_adapter else ("base", parse_origin(name))
        case "commit", {"source": str(name)}:
            # A local source is the revision itself, as it was saved. One on the Hub is a model of its own.
            if (origin := parse_origin(name)).is_on_hub:
                yield "source", origin
        # Parsing the tensors of each record would take most of the time in a long training run.
        case _ if "made" in record.details or (record.kind != "commit" and b'"certificate"' in record.signed.body):
            sources: dict[int | str, None] = {}
            for change in record.tensors:
                with suppress(ProvenanceError):  # These details only resemble a derivation.
                    sources |= dict.fromkeys(parent.origin for parent in list_parents(record, change))
            yield from (("donor", source if isinstance(source, int) else parse_origin(source)) for source in sources)


def _iter_merge_parents(config: Json, parents: list[str]) -> Iterator[tuple[str, Origin]]:
    """The config names a parent by its origin, or as `model+adapter`."""
    config_text, base = json.dumps(config), str(config.get("base_model"))
    for name in parents:
        if json.dumps(f"+{name}")[1:] in config_text:
            yield "adapter", parse_origin(name, "adapter")
        else:
            yield "base" if base == name or base.startswith(f"{name}+") else "parent", parse_origin(name)
