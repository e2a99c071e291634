import ml_dtypes
import numpy as np
import pytest

from ledger.core.numerics.arrays import array_to_bytes
from ledger.core.numerics.drift import count_new_nonfinite, measure_drift
from ledger.core.segments import Difference, Tensor
from ledger.utils.content import Bytes


def build_arguments(old, new):
    (old_bytes, *old_spec), (new_bytes, *new_spec) = array_to_bytes(old), array_to_bytes(new)
    difference = Difference("f", "a", Tensor("f", "a", *old_spec, ""), Tensor("f", "a", *new_spec, ""))
    return difference, Bytes(old_bytes), Bytes(new_bytes)


@pytest.mark.parametrize("size", [5, 4097, 600_001])
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [*((ml_dtypes.bfloat16, scale) for scale in (1, 1e-25, 1e30)), ("f2", 1), (ml_dtypes.float8_e4m3fn, 1), ("f4", 1)],
)
def test_drift_equals_the_float64_reference(size, dtype, scale):
    values, noise = np.random.default_rng(0).standard_normal((2, size), "f4") * scale
    old, new = values.astype(dtype), (values + 0.2 * noise).astype(dtype)
    delta = new.astype("f8") - old.astype("f8")
    expected = {
        "changed": np.count_nonzero(old.view(f"u{old.itemsize}") != new.view(f"u{old.itemsize}")),
        "nonfinite": 0,
        "max_abs": abs(delta).max(),
        "l2": np.linalg.norm(delta),
        "relative": np.linalg.norm(delta) / np.linalg.norm(old.astype("f8")),
    }
    drift = measure_drift(*build_arguments(old, new))
    assert drift.pop("type") == "numeric" and drift == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, "f2", "f4", ml_dtypes.float8_e5m2])
def test_only_values_that_were_finite_count_as_new_nonfinite(dtype):
    old = np.array([np.nan, np.inf, np.nan, 1, 1, 1], dtype)
    arguments = build_arguments(old, np.array([np.nan, -np.inf, 0, np.nan, np.inf, 3], dtype))
    drift = measure_drift(*arguments)
    assert (count_new_nonfinite(*arguments), drift["nonfinite"], drift["max_abs"]) == (2, 4, 2)
    assert count_new_nonfinite(*build_arguments(old, np.append(old, old[:1]))) == 1
