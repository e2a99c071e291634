"""The contract of `ObjectStore`, for the local store and for a backend without a file system."""

import pytest

import ledger
from ledger.storage.objects.codecs import Factors
from ledger.storage.objects.local_store import LocalObjectStore
from ledger.storage.objects.object_store import ObjectStore
from ledger.utils.content import Bytes
from tests.ledger.helpers import make_low_rank, make_weights


class MemoryObjectStore(ObjectStore):
    def __init__(self):
        super().__init__()
        self.objects = {}

    def open_object(self, digest):
        return Bytes(self.objects[digest]) if digest in self.objects else None

    def write_object(self, digest, chunks):
        self.objects[digest] = b"".join(chunks)

    def list_digests(self):
        return set(self.objects)

    def flush(self):
        pass


def create_local_store(directory):
    (directory / "objects").mkdir()
    return LocalObjectStore(directory, directory)


def create_batching_store(directory):
    (directory / "packs").mkdir()
    store = create_local_store(directory)
    store.batch_small_objects()
    return store


@pytest.fixture(
    params=[create_local_store, create_batching_store, lambda directory: MemoryObjectStore()],
    ids=["local", "batching", "memory"],
)
def store(request, tmp_path):
    return request.param(tmp_path)


def make_segment(values):
    data = values.tobytes()
    return ledger.Tensor("file", "name", "F32", values.shape, ledger.compute_sha256(data)), Bytes(data)


def test_segment_round_trips(store):
    tensor, content = make_segment(make_weights()["a"])
    assert store.read(tensor.sha256) is None and store.get_replay_cost(tensor.sha256) is None
    store.add_segment(tensor, content)
    store.flush()
    assert store.read(tensor.sha256) == content.read_all() and store.get_replay_cost(tensor.sha256) == 0
    assert store.list_digests() == {tensor.sha256}


@pytest.mark.parametrize("low_rank", [False, True])
def test_delta_is_rebuilt_from_its_base_and_needs_it(store, low_rank):
    values, update = make_weights()["a"], make_low_rank()
    (old, old_content), (new, new_content) = make_segment(values), make_segment(update.apply(values))
    factors = [Factors(update.rank, update.to_bytes())] if low_rank else []
    store.add_segment(old, old_content)
    if low_rank:
        store.add_updates(new, new_content, old, factors)
    else:
        store.add_delta(new, new_content, old.sha256, old_content)
    assert store.read(new.sha256) == new_content.read_all() and store.find_updates(old, new) == (factors, low_rank)
    store.flush()
    store.write_object(old.sha256, [b"damaged"])
    assert store.read(new.sha256) is None and store.get_replay_cost(new.sha256) is None


def test_object_stored_under_another_digest_is_not_returned(store):
    (first, content), (second, _) = (make_segment(make_weights()[name]) for name in "ab")
    store.add_segment(first, content)
    store.write_object(second.sha256, [store.open_object(first.sha256).read_all()])
    assert store.read(second.sha256) is None


def test_failed_write_changes_nothing(store):
    (first, content), (second, other) = (make_segment(make_weights()[name]) for name in "ab")
    store.add_segment(first, content)
    for tensor, mismatched in ((first, other), (second, content)):
        with pytest.raises(ledger.IntegrityError):
            store.add_segment(tensor, mismatched)
    assert store.list_digests() == {first.sha256} and store.read(first.sha256) == content.read_all()
