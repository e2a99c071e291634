"""The delta codec, its chains, and hints."""

import json
import struct

import ml_dtypes
import numpy as np
import pytest
import rfc8785
import zstandard

import ledger
from ledger.core.numerics.drift import measure_drift
from ledger.storage.objects import codecs, delta_chains
from ledger.storage.objects.local_store import LocalObjectStore
from ledger.utils.content import BLOCK_SIZE, Bytes, map_parallel
from tests.checksums import hash_files
from tests.ledger.helpers import flip_bit, get_store_path, make_low_rank, make_weights, save_checkpoint
from tests.ledger.second_verifier import decode_differences

DTYPES = {"F16": np.float16, "BF16": ml_dtypes.bfloat16, "F32": np.float32}


def add_noise(values, scale, rng):
    return (values.astype("f4") + scale * rng.standard_normal(values.shape, "f4")).astype(values.dtype)


def encode_pair(dtype, old, new):
    tensor = ledger.Tensor("file", "name", dtype, new.shape, ledger.compute_sha256(new.tobytes()))
    return b"".join(codecs.encode_delta(tensor, Bytes(new.tobytes()), "0" * 64, Bytes(old.tobytes())))


def decode_object(data, base):
    return codecs.EncodedObject.parse(Bytes(data), "a test").decode(base)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [0, 1e-8, 3e-5, 1e-2, None])
def test_every_bit_pattern_round_trips_and_follows_the_format_page(dtype, scale):
    rng, width = np.random.default_rng(0), np.dtype(DTYPES[dtype]).itemsize
    old = rng.standard_normal(20_001, "f4").astype(DTYPES[dtype])
    with np.errstate(all="ignore"):
        new = np.frombuffer(rng.bytes(old.nbytes), old.dtype).copy() if scale is None else add_noise(old, scale, rng)
    special = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1, 1], old.dtype)
    special.view(f"u{width}")[-2:] = 1, 2 ** (8 * width) - 1  # A subnormal, and a NaN with a payload.
    old[:64], new[:64] = np.repeat(special, 8), np.tile(special, 8)
    data = encode_pair(dtype, old, new)
    assert decode_object(data, Bytes(old.tobytes())).read_all() == new.tobytes()
    assert decode_differences(data, old.tobytes()) == new.tobytes()


def test_mixed_chain_decodes_any_range_across_blocks():
    rng = np.random.default_rng(0)
    values = rng.standard_normal(BLOCK_SIZE // 2 + 999, "f4").astype(ml_dtypes.bfloat16)
    content = Bytes(values.tobytes())
    for scale in (3e-5, 3e-4, 1e-2, 0, 3e-5):
        new = add_noise(values, scale, rng)
        new[rng.integers(len(new), size=500)] *= 2**-12  # Outliers that later frames select by exponent.
        content, values = decode_object(encode_pair("BF16", values, new), content), new
    assert content.read_all() == values.tobytes()
    assert content.read(BLOCK_SIZE - 3, 9) == values.tobytes()[BLOCK_SIZE - 3 :][:9]


@pytest.mark.parametrize(("scale", "limit"), [(3e-5, 0.005), (1e-3, 0.1), (1e-2, 0.3)])
def test_noise_costs_about_its_entropy(scale, limit):
    rng = np.random.default_rng(0)
    old = rng.standard_normal(300_000, "f4").astype(ml_dtypes.bfloat16)
    assert len(encode_pair("BF16", old, add_noise(old, scale, rng))) < limit * old.nbytes


@pytest.mark.parametrize(
    ("limit", "outlier_count", "payload"),
    [(256, 0, bytes(6)), (128, 0, bytes(6)), (0, 1, bytes([8, 0, 0, 0, 1, 0])), (0, 9, bytes(54)), (256, 0, bytes(17))],
)
def test_malformed_frame_is_an_integrity_error(limit, outlier_count, payload):
    frame = struct.pack("<HI", limit, outlier_count) + zstandard.compress(payload)
    fields = {"codec": "differences", "size": 16, "base": "0" * 64, "dtype": "BF16", "coded": 1, "frames": [len(frame)]}
    with pytest.raises(ledger.IntegrityError):
        decode_object(b"".join(codecs._append_footer([frame], fields)), Bytes(bytes(16))).read_all()


@pytest.mark.parametrize(("scales", "share"), [([3e-5] * 20, 0.02), ([1e-3] * 4, 0.2), ([0.2] + [3e-5] * 8, 0.2)])
def test_chains_stay_short_and_every_revision_is_rebuilt(tmp_path, scales, share):
    rng = np.random.default_rng(0)
    versions = [rng.standard_normal((256, 256), "f4").astype(ml_dtypes.bfloat16)]
    repository = ledger.init(save_checkpoint(tmp_path / "model", {"a": versions[0]}))
    size = repository.gc().store
    for scale in scales:
        versions.append(add_noise(versions[-1], scale, rng))
        with repository.change("step") as change:
            change.write("a", versions[-1])
        chain = LocalObjectStore(repository.folder).read_chain(change.record.tensors[0].after.sha256)[0]
        assert len(chain) <= delta_chains.MAX_CHAIN_LENGTH
        assert sum(encoded.cost for encoded in chain) <= delta_chains.MAX_CHAIN_COST + 2
    assert repository.gc().store - size < share * len(scales) * versions[0].nbytes
    assert [repository.read("a", number).tobytes() for number in range(len(versions))] == [
        v.tobytes() for v in versions
    ]


@pytest.fixture
def matrix_repository(tmp_path):
    weights = {name: values.astype(ml_dtypes.bfloat16) for name, values in make_weights(0, "ab", (256, 384)).items()}
    return ledger.init(save_checkpoint(tmp_path / "model", weights))


def test_hinted_write_costs_the_store_and_a_patch_about_its_factors(matrix_repository, tmp_path):
    repository, rng = matrix_repository, np.random.default_rng(1)
    left, right = (0.1 * rng.standard_normal((count, 8), "f4") for count in (256, 384))
    merged = (repository.read("a").astype("f4") + left @ right.T).astype(ml_dtypes.bfloat16)
    hint, size = ledger.LowRank.quantise(left, right), repository.gc().store
    assert hint.apply(repository.read("a")).tobytes() != merged.tobytes()
    with repository.change("merge") as change:
        change.write("a", merged, hint=hint)
    limit = 1.2 * len(hint.to_bytes())
    assert repository.gc().store - size < limit and repository.export(tmp_path / "patch")["bytes"] < limit + 2000
    recipient = repository.checkout(tmp_path / "recipient", 0)
    ledger.apply(recipient, tmp_path / "patch")
    assert hash_files(recipient) == hash_files(repository.folder)
    for copy in (repository, ledger.open(recipient)):
        copy.rollback()
        factors = copy.factors(0, 1)["a"]
        assert copy.read("a", 1).tobytes() == merged.tobytes() and not factors.is_exact
        assert np.allclose(factors.left @ factors.right.T, left @ right.T, atol=1e-4)


def test_hint_that_does_not_explain_the_bytes_is_dropped(matrix_repository):
    overflowing = ledger.LowRank.quantise(np.full(256, 1e30), np.full(384, 1e30))
    for hint in (make_low_rank((256, 384)), overflowing):
        with matrix_repository.change("claim") as change:
            change.write("a", change.read("a") * ml_dtypes.bfloat16(2), hint=hint)
        assert matrix_repository.factors() == {}
    for hint in (make_low_rank((384, 256)), (1, 2)):
        with pytest.raises(ledger.UsageError), matrix_repository.change("claim") as change:
            change.write("a", change.read("a"), hint=hint)
    assert matrix_repository.verify(deep=True).ok


def test_factors_span_records_and_updates_report_their_rounding(matrix_repository):
    updates = [make_low_rank((256, 384), seed, rank=2) for seed in range(2)]
    for update in updates:
        exact = update.apply(matrix_repository.read("a").astype("f4"))
        with matrix_repository.change("edit") as change:
            errors = list(map_parallel(lambda name, update=update: change.update(name, update), "ab"))
        assert errors[0] == pytest.approx(np.square(matrix_repository.read("a").astype("f8") - exact).sum(), rel=1e-4)
    with matrix_repository.change("overwrite") as change:
        change.write("b", change.read("a"))
    (name, factors), *others = matrix_repository.factors(0).items()
    assert (name, others, factors.is_exact) == ("a", [], True)
    assert [update.to_bytes() for update in factors.updates] == [update.to_bytes() for update in updates]


@pytest.fixture
def wide(tmp_path):
    """Record 1 changes 200 small tensors, by amounts from 1e-30 to 1e24."""
    weights = make_weights(0, [f'é"\n{index}' for index in range(200)], (4,))
    repository = ledger.init(save_checkpoint(tmp_path / "model", weights | {"zero": np.zeros(4)}))
    scaled = {
        name: values * np.float32(10 ** (index % 55 - 30.5)) for index, (name, values) in enumerate(weights.items())
    }
    save_checkpoint(repository.folder, scaled | {"zero": np.full(4, 1e-7)})
    assert repository.commit("every tensor", details={"range": (0, 1)}).to_json() == repository.head.to_json()
    return repository


def test_wide_commit_shares_one_file_and_is_canonical(wide):
    store, body = get_store_path(wide.folder), wide.head.signed.body
    batch = LocalObjectStore(wide.folder)._find_batched(wide.head.tensors[0].after.sha256)
    assert len(list(store.glob("objects/*"))) < 3 and wide.verify(deep=True).ok
    assert body == rfc8785.dumps(json.loads(body, parse_int=float))
    flip_bit(batch.file, offset=batch.start + 20)
    assert [finding.code for finding in wide.verify(deep=True).findings] == ["object"]
    wide.rollback(to=0)  # It stores the working copy of the damaged object first.
    wide.gc()
    assert wide.rollback(to=1) and wide.verify(deep=True).ok


def test_large_record_reads_its_changes_on_demand(wide):
    record = wide.log()[1]
    assert record.tensor_count == len(record.tensors) == 201 and record == wide.head
    (wide.folder / ".ledger" / "ledger.db").rename(wide.folder / ".ledger" / "moved")
    with pytest.raises(ledger.IntegrityError):
        assert record.signed


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float64, np.int8])
def test_drift_in_bulk_equals_drift_one_by_one(tmp_path, dtype):
    old, new = (
        {n: (4 * v).astype(dtype) for n, v in make_weights(seed, map(str, range(70)), (5,)).items()} for seed in (0, 1)
    )
    with np.errstate(all="ignore"):
        old["0"][:], new["1"][0] = 0, np.float32("nan").astype(dtype)
    repository = ledger.init(save_checkpoint(tmp_path / "model", old))
    for change in repository.commit("all", save_checkpoint(tmp_path / "new", new)).tensors:
        sides = (Bytes(side[change.name].tobytes()) for side in (old, new))
        expected = measure_drift(change, *sides)
        assert change.drift == {k: pytest.approx(v, rel=1e-5) if type(v) is float else v for k, v in expected.items()}
    assert hash_files(repository.folder) == hash_files(tmp_path / "new") and repository.verify(deep=True).ok
