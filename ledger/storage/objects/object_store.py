"""The object store: the bytes of every revision, addressed by their digest.

An object may be a delta against another object. A pack is a plain copy of a whole file, with an index. A backend is
untrusted: candidates are unverified, and their reader compares the digest.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile

from ledger.core.segments import DIGEST_PATTERN, Segment, Tensor
from ledger.errors import IntegrityError
from ledger.storage.objects.codecs import (
    EncodedObject,
    Factors,
    compute_update_cost,
    encode_delta,
    encode_planes,
    encode_updates,
    estimate_delta,
)
from ledger.storage.objects.delta_chains import DENSE_COST, count_spanned_deltas
from ledger.utils.content import SMALL_SIZE, Buffer, Content, find_verified, read_verified

MAX_REPLAY_COST = 128
"""An object is stored whole when rebuilding it would cost more than this many rank-1 updates."""


class ObjectStore(ABC):
    """A backend implements the four abstract methods. Encoding, delta chains and verification are shared."""

    def __init__(self) -> None:
        self._verified: dict[str, Content] = {}

    @abstractmethod
    def open_object(self, digest: str) -> Content | None:
        """Return the encoded object stored under `digest`, or None."""

    @abstractmethod
    def write_object(self, digest: str, chunks: Iterable[Buffer]) -> None:
        """Store an encoded object atomically, replacing any other. If `chunks` raises, nothing changes."""

    @abstractmethod
    def list_digests(self) -> set[str]:
        """Return every digest that an object or a pack is stored for, valid or not."""

    @abstractmethod
    def flush(self) -> None:
        """Make the objects written so far durable. This must precede the record that refers to them."""

    def iter_packed(self, digest: str) -> Iterator[Content]:
        """Yield the plain copies of `digest` in packs. By default a store has none."""
        return iter(())

    def get_verified(self, digest: str) -> Content | None:
        """Return the packed bytes of `digest` if this instance has already hashed them."""
        return self._verified.get(digest)

    def read_chain(self, digest: str) -> tuple[list[EncodedObject], str | None]:
        """The objects that rebuild `digest`, its own first, and the packed digest that is the base of the last."""
        chain: list[EncodedObject] = []
        base: str | None = digest
        while base is not None and DIGEST_PATTERN.fullmatch(base) and (file := self.open_object(base)) is not None:
            chain.append(EncodedObject.parse(file, f"the store under {base}"))
            if len(chain) > 2 * MAX_REPLAY_COST:
                raise IntegrityError(f"the bases of object {digest} form a cycle")
            base = chain[-1].base
        return chain, base

    def iter_candidates(self, digest: str) -> Iterator[Content]:
        with suppress(IntegrityError):
            chain, root = self.read_chain(digest)
            bases: Iterable[Content | None] = [None] if root is None else self.iter_packed(root) if chain else []
            for content in bases:
                for encoded in reversed(chain):
                    content = encoded.decode(content)
                assert content is not None
                yield content
        yield from self.iter_packed(digest)

    def read(self, digest: str) -> bytearray | None:
        """The bytes with this digest, if the store has an intact copy."""
        return read_verified(self.iter_candidates(digest), digest)

    def get_replay_cost(self, digest: str) -> int | None:
        """The cost of rebuilding `digest`, or None if anything that it needs is missing or damaged."""
        with suppress(IntegrityError, FileNotFoundError):
            chain, root = self.read_chain(digest)
            has_root = root is None or self._verify_packed(root)
            if has_root and all(encoded.is_intact() for encoded in chain):
                return sum(encoded.cost for encoded in chain)
        return None

    def _verify_packed(self, digest: str) -> bool:
        if digest not in self._verified and (content := find_verified(self.iter_packed(digest), digest)):
            self._verified[digest] = content
        return digest in self._verified

    def find_updates(self, before: Tensor, after: Tensor) -> tuple[list[Factors], bool]:
        """The updates that lead from one tensor to the other, if the store has them, and whether they do so exactly."""
        steps: list[Factors] = []
        is_exact = True
        with suppress(IntegrityError):
            for encoded in self.read_chain(after.sha256)[0]:
                if not (encoded.is_update_of(after) and encoded.is_intact()):
                    break
                steps[:0] = encoded.list_factors()
                is_exact = is_exact and encoded.description["codec"] == "updates"
                if encoded.base == before.sha256:
                    return steps, is_exact
        return [], False

    def add_segment(self, segment: Segment, content: Content) -> None:
        self.write_object(segment.sha256, encode_planes(segment, content))

    def add_delta(self, tensor: Tensor, content: Content, base_digest: str, base: Content) -> None:
        """Store `tensor` against `base`, which the store holds intact, or against an ancestor of that, or whole."""
        if tensor.size > SMALL_SIZE:  # A smaller delta wouldn't save enough to pay for its time.
            chain = self.read_chain(base_digest)[0]
            deltas = [e.measure_delta(tensor.dtype) for e in takewhile(lambda e: e.base and not e.ranks, chain)]
            count = count_spanned_deltas(deltas, estimate_delta(tensor, content, base)) if deltas else 0
            if count is not None and sum(encoded.cost for encoded in chain[count:]) + DENSE_COST <= MAX_REPLAY_COST:
                digest = str(chain[count - 1].base) if count else base_digest
                ancestor = base if not count else self._verified.get(digest)
                if ancestor := ancestor or find_verified(self.iter_candidates(digest), digest):
                    return self.write_object(tensor.sha256, encode_delta(tensor, content, digest, ancestor))
        return self.add_segment(tensor, content)

    def add_updates(
        self,
        tensor: Tensor,
        content: Content,
        base: Tensor,
        steps: Sequence[Factors],
        prediction: Content | None = None,
    ) -> None:
        """Store `tensor` as `steps` on `base`, which the store holds intact, or else whole.

        Without a `prediction`, the steps give `content` exactly. With one, its differences from that are stored too.
        """
        cost = sum(encoded.cost for encoded in self.read_chain(base.sha256)[0]) + (DENSE_COST if prediction else 0)
        if cost + compute_update_cost(step.rank for step in steps) > MAX_REPLAY_COST:
            self.add_segment(tensor, content)
        elif prediction:
            self.write_object(tensor.sha256, encode_delta(tensor, content, base.sha256, prediction, steps))
        else:
            self.write_object(tensor.sha256, encode_updates(base, steps))


def are_worth_storing(steps: Sequence[Factors], tensor: Tensor) -> bool:
    """Whether there are factors, and they take less than half of the tensor's size."""
    return bool(steps) and sum(2 * sum(tensor.shape) * step.rank for step in steps) < tensor.size // 2
