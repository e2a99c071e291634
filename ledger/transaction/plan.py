"""The input of the write path."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ledger.core.segments import Json, Location, Segment
from ledger.core.state import State
from ledger.storage.objects.codecs import Factors
from ledger.utils.content import Content


@dataclass(frozen=True)
class CommitPlan:
    kind: str
    message: str
    after: State
    details: Mapping[str, Any] = field(default_factory=dict)
    attachments: Mapping[str, bytes] = field(default_factory=dict)
    contents: Mapping[str, Content] = field(default_factory=dict)
    """The new bytes by digest, hashed by the code that built the plan."""
    updates: Mapping[Location, tuple[Factors, ...]] = field(default_factory=dict)
    """The low-rank updates that lead from a tensor's recorded bytes to its new ones."""
    hints: Mapping[Location, tuple[Factors, ...]] = field(default_factory=dict)
    """Updates that are claimed to lead there approximately. They are kept only if the bytes bear that out."""
    certificates: Mapping[Location, Json] = field(default_factory=dict)
    """Certificates that have been checked against the bytes."""
    fingerprints: Mapping[str, bytes] = field(default_factory=dict)
    """By digest, those of the bytes that were hashed for the plan. Other copies are checked against them."""
    drifts: Mapping[tuple[Segment | None, Segment | None], Json] = field(default_factory=dict)
    """The drift between pairs of tensors, measured on the blocks that gave their digests."""
    working: State | None = None
    """The result of a scan under the current lock, where the working files may differ from the head."""
    salvage: bool = False
    """Keep the working files that are replaced or removed."""
    thin: bool = False
    """Don't store the new tensors."""
    irreversible: bool = False
    """Commit even if the old bytes are unavailable."""
