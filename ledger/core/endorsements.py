"""What remains of a history when some of its keys aren't trusted. No I/O.

1. An endorsement counts only if its own record is vouched for, so a leaked key can't endorse anything.
2. It covers the records before it that its `keys` signed, and none after it. The hash chain fixes which those are.
3. It vouches for the covered records up to its revision `to`, and returns to that revision's state.
4. A revision is unvouched from the first record that is neither trusted nor vouched for, up to the next endorsement.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class SignatureInfo(NamedTuple):
    """The fields that the rules need of one record."""

    number: int
    key: str
    endorsed_revision: int | None = None
    endorsed_keys: Sequence[str] = ()


@dataclass
class TrustAssessment:
    uncovered: dict[str, list[int]] = field(default_factory=dict)
    """Each untrusted key, with the numbers of its records that no endorsement covers, oldest first."""
    unvouched_records: set[int] = field(default_factory=set)
    unvouched_revisions: set[int] = field(default_factory=set)
    """The revisions whose state may depend on an unvouched record."""


def assess_signatures(signatures: Sequence[SignatureInfo], trusted: Container[str]) -> TrustAssessment:
    """Apply the rules to the `signatures` of a linked chain, oldest first."""
    result, covered_keys = TrustAssessment(), set[str]()
    vouched_through = signatures[-1].number if signatures else 0
    for number, key, endorsed_revision, endorsed_keys in reversed(signatures):
        if key not in trusted and key not in covered_keys:
            result.uncovered.setdefault(key, []).append(number)
        if key not in trusted and not (key in covered_keys and number <= vouched_through):
            result.unvouched_records.add(number)
        elif endorsed_revision is not None:
            covered_keys.update(endorsed_keys)
            if number <= vouched_through:
                vouched_through = endorsed_revision
    for numbers in result.uncovered.values():
        numbers.reverse()
    unvouched = False
    for signature in signatures:
        unvouched = signature.number in result.unvouched_records or (unvouched and signature.endorsed_revision is None)
        if unvouched:
            result.unvouched_revisions.add(signature.number)
    return result
