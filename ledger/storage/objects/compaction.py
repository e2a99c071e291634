"""Removes bytes from the local store. A replacement is durable before anything is deleted, so a kill loses nothing."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from pathlib import Path

from ledger.core.segments import Segment, Tensor
from ledger.errors import IntegrityError
from ledger.storage.objects.codecs import EncodedObject, predict_content
from ledger.storage.objects.delta_chains import MAX_CHAIN_LENGTH
from ledger.storage.objects.local_store import LocalObjectStore
from ledger.storage.objects.object_store import are_worth_storing
from ledger.utils.content import Content, find_verified, map_with_progress, materialize_content
from ledger.utils.durable import PARTIAL_PREFIX


def _read_base(store: LocalObjectStore, digest: str) -> str | None:
    file = store.open_object(digest)
    return EncodedObject.parse(file, f"the store under {digest}").base if file else None


def add_bases(store: LocalObjectStore, digests: Iterable[str]) -> set[str]:
    """`digests`, and everything that their objects build on. Raises IntegrityError if one of those is unreadable."""
    needed = set(digests)
    for digest in (queue := list(needed)):
        if (base := _read_base(store, digest)) is not None and base not in needed:
            needed.add(base)
            queue.append(base)
    return needed


def detach_objects(store: LocalObjectStore, retained: Mapping[str, Segment], dropped: Set[str]) -> None:
    """Encode again each `retained` object whose base is `dropped`. One that can't be decoded keeps its base."""
    families: dict[str, list[Segment]] = defaultdict(list)
    for digest, segment in retained.items():
        if _read_base(store, digest) in dropped:
            with suppress(IntegrityError):
                chain, root = store.read_chain(digest)
                families[root or (chain[-2].base if len(chain) > 1 else None) or digest].append(segment)

    def detach_family(segments: list[Segment]) -> None:
        """The objects of one tree of deltas, oldest first. Each can build on the one before it."""
        previous = None
        for segment in segments:
            if content := find_verified(store.iter_candidates(segment.sha256), segment.sha256):
                with materialize_content(content, store.root) as decoded:
                    _detach_object(store, segment, decoded, previous, retained, dropped)
                previous = segment

    map_with_progress("Recoding", detach_family, list(families.values()), lambda family: sum(s.size for s in family))
    store.flush()


def _detach_object(
    store: LocalObjectStore,
    segment: Segment,
    content: Content,
    previous: Segment | None,
    retained: Mapping[str, Segment],
    dropped: Set[str],
) -> None:
    ancestors = (retained.get(encoded.base or "") for encoded in store.read_chain(segment.sha256)[0])
    # A deep `previous` would lengthen the chains of the objects that build on this one.
    is_shallow = previous is not None and len(store.read_chain(previous.sha256)[0]) <= MAX_CHAIN_LENGTH
    for base in (next(filter(None, ancestors), None), previous if is_shallow else None):
        if not (isinstance(segment, Tensor) and isinstance(base, Tensor) and segment.value[:2] == base.value[:2]):
            continue
        chain = {encoded.base for encoded in store.read_chain(base.sha256)[0]}
        if segment.sha256 in chain or not dropped.isdisjoint(chain) or store.get_replay_cost(base.sha256) is None:
            continue
        steps, is_exact = store.find_updates(base, segment)
        if base_content := find_verified(store.iter_candidates(base.sha256), base.sha256):
            if not are_worth_storing(steps, segment):
                return store.add_delta(segment, content, base.sha256, base_content)
            prediction = None if is_exact else predict_content(base_content, segment.dtype, segment.shape, steps)
            return store.add_updates(segment, content, base, steps, prediction)
    return store.add_segment(segment, content)


def remove_unneeded(store: LocalObjectStore, needed: Set[str], dropped: Set[str]) -> None:
    """Delete partial files, and each object that isn't `needed`. An unreadable pack or batch stays.

    A pack with needed bytes is copied without the rest only if that has `dropped` ones. `store` is outdated afterwards.
    """
    loose = store.list_loose_digests()
    garbage: list[Path] = [store.objects / digest for digest in loose - needed]
    for batch in list(store.batches):
        objects = batch.list_objects()
        kept = [digest for digest in objects if digest in needed and digest not in loose]
        if len(kept) < len(objects):
            if kept:
                store.add_batch((digest, objects[digest].read_all()) for digest in kept)
            garbage.insert(0, batch.path)  # Before the files that take precedence over its objects.
    outdated = [
        pack
        for pack, ranges in store.pack_indexes.items()
        if ranges and (needed.isdisjoint(ranges) or not needed >= dropped & ranges.keys())
    ]
    for pack in outdated:
        if contents := _list_sole_copies(store, pack, needed, outdated):
            store.add_partial_pack(contents)
        garbage += [pack, pack.with_suffix(".json")]
    for path in (*garbage, *store.objects.glob(f"{PARTIAL_PREFIX}*"), *store.packs.glob(f"{PARTIAL_PREFIX}*")):
        path.unlink()


def _list_sole_copies(
    store: LocalObjectStore, pack: Path, needed: Set[str], outdated: list[Path]
) -> dict[str, Content]:
    """The `needed` ranges of `pack` that no remaining pack, such as that of an interrupted attempt, has intact."""
    contents: dict[str, Content] = {}
    for digest in filter(needed.__contains__, store.pack_indexes[pack]):
        copies = list(store.iter_packed(digest))
        if not find_verified((copy for copy in copies if copy.file not in outdated), digest):
            contents.update((digest, copy) for copy in copies if copy.file == pack)
    return contents
