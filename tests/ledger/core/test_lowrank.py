import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ledger
from ledger.storage.objects import object_store
from tests.checksums import hash_files
from tests.ledger.helpers import load_checkpoint, make_low_rank, make_weights, save_checkpoint


def apply_reference(weight, update):
    """The format's arithmetic, with the product in integers."""
    product = (update.left.astype(np.int64) @ update.right.astype(np.int64).T).astype(np.float32)
    delta = product * update.left_scale[:, None] * update.right_scale
    return (weight.astype(np.float32) + delta).astype(weight.dtype)


@given(
    st.sampled_from([np.float32, np.float16, ml_dtypes.bfloat16]),
    st.sampled_from([(1, 1), (5, 3), (700, 900), (3, 70_000)]),
    st.sampled_from([1, 2, 40]),
    st.sampled_from([1, 32767]),
)
def test_apply_equals_integer_arithmetic_to_the_bit(dtype, shape, rank, largest):
    rng = np.random.default_rng(rank)
    factors = [
        part
        for count in shape
        for part in (
            rng.integers(-largest, largest + 1, (count, rank), np.int16),
            rng.random(count, "f4") / largest,
        )
    ]
    weight = rng.standard_normal(shape).astype(dtype)
    weight[::2] = -0.0
    update = ledger.LowRank(*factors)
    assert update.apply(weight).tobytes() == apply_reference(weight, update).tobytes()


def test_quantisation_is_close_even_when_the_columns_are_out_of_balance():
    rng = np.random.default_rng(0)
    scales = np.array([1e-6, 1, 1e6])
    left, right = rng.standard_normal((60, 3)) * scales, rng.standard_normal((90, 3)) / scales
    applied = ledger.LowRank.quantise(left, right).apply(np.zeros((60, 90), "f4"))
    assert np.linalg.norm(applied - left @ right.T) < 1e-4 * np.linalg.norm(left @ right.T)


def test_update_that_is_not_finite_or_does_not_fit_is_refused(repository):
    with pytest.raises(ledger.UsageError, match="finite"):
        ledger.LowRank.quantise(np.array([np.nan]), np.ones(2))
    overflowing = ledger.LowRank.quantise(np.full(32, 1e30), np.full(48, 1e30))
    for update, message in ((overflowing, "aren't finite"), (make_low_rank((48, 32)), "doesn't fit")):
        with pytest.raises(ledger.UsageError, match=message), repository.change("x") as change:
            change.update("a", update)
    assert repository.head.number == 0


def test_store_keeps_factors_and_rebuilds_every_revision_across_a_full_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(object_store, "MAX_REPLAY_COST", 6)
    shape = (600, 500)
    repository = ledger.init(save_checkpoint(tmp_path / "model", make_weights(names="abcd", shape=shape)))
    expected, states, sizes = (
        make_weights(names="a", shape=shape)["a"],
        [hash_files(repository.folder)],
        [repository.gc().store],
    )
    for seed in range(5):
        with repository.change("edit") as change:
            for update in (make_low_rank(shape, seed), make_low_rank(shape, seed, rank=3)):
                change.update("a", update)
                expected = apply_reference(expected, update)
        states.append(hash_files(repository.folder))
        sizes.append(repository.gc().store)
    assert load_checkpoint(repository.folder)["a"].tobytes() == expected.tobytes()
    assert [growth < 0.02 * expected.nbytes for growth in np.diff(sizes)] == [True, True, True, False, True]
    for revision in (2, 0, 5, 3, 4):
        repository.rollback(to=revision)
        assert hash_files(repository.folder) == states[revision]
    assert repository.verify(deep=True).ok


def test_factors_cannot_change_after_they_were_applied():
    parts = [
        array.copy()
        for array in (
            make_low_rank().left,
            make_low_rank().left_scale,
            make_low_rank().right,
            make_low_rank().right_scale,
        )
    ]
    update = ledger.LowRank(*parts)
    parts[1] *= 2
    assert update.to_bytes() == make_low_rank().to_bytes()
    with pytest.raises(ValueError, match="read-only"):
        update.left_scale[0] = 0


def test_update_after_a_write_is_not_taken_for_an_update_of_the_old_bytes(repository):
    with repository.change("both") as change:
        change.write("a", make_weights(1)["a"])
        change.update("a", make_low_rank())
    assert (
        repository.read("a").tobytes() == apply_reference(make_weights(1)["a"], make_low_rank()).tobytes()
        and repository.verify(deep=True).ok
    )


@pytest.mark.parametrize("magnitude", [1e-22, 1e-3, 1.0, 1e19])
@pytest.mark.parametrize("rank", [1, 40])
def test_bfloat16_rounds_every_value_as_ml_dtypes_does(magnitude, rank):
    """All bit patterns, across tiles and padded panels: subnormals, ties, overflow, infinities and NaNs."""
    rng = np.random.default_rng(0)
    patterns = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16)
    update = ledger.LowRank.quantise(*(magnitude * rng.normal(size=(count, rank)) for count in (300, 577)))
    with np.errstate(all="ignore"):
        for values in (patterns, patterns[np.isfinite(patterns)]):
            weight = np.resize(values, update.shape)
            assert update.apply(weight).tobytes() == apply_reference(weight, update).tobytes()


def test_stack_is_updated_matrix_by_matrix_and_replayed_from_its_factors(tmp_path):
    rng, shape = np.random.default_rng(0), (3, 500, 400)  # The store's blocks end inside a matrix.
    weight = rng.standard_normal(shape).astype("f4")
    weight[:, ::2] = -0.0
    left, right = rng.standard_normal((3, 500, 2)), rng.standard_normal((3, 400, 2))
    left[1] = 0
    expected = weight.copy()
    for index in (0, 2):
        expected[index] = apply_reference(weight[index], ledger.LowRank.quantise(left[index], right[index]))
    repository = ledger.init(save_checkpoint(tmp_path / "model", {"a": weight}))
    with repository.change("edit") as change:
        change.update("a", ledger.LowRank.quantise(left, right))
    assert repository.read("a").tobytes() == expected.tobytes()
    factors = repository.factors()["a"]
    assert np.allclose(factors.left @ factors.right.mT, left @ right.mT, atol=1e-3)
    repository.rollback()
    assert repository.read("a", 1).tobytes() == expected.tobytes()
