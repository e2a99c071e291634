"""What every method in the registry must do."""

import numpy as np
import pytest
import torch

from ledger import NUMPY_DTYPES
from surgery.merging import selection
from surgery.merging.backends import Backend, TorchBackend
from surgery.merging.methods.registry import METHODS
from surgery.merging.tensor_group import TensorGroup
from tests.surgery.merging import references

SHAPE = (301, 131)  # Above the size at which selection samples, and no multiple of a block or of a random draw.
EXAMPLES = {"weight": [0.7, 0.2, 0.4], "density": [0.5, 0.3, 0.8], "t": 0.03, "scale": [1.5], "select_topk": 0.4}
VARIANTS = [
    ("linear", {"normalize": False}),
    ("nuslerp", {"nuslerp_flatten": False}),
    ("nuslerp", {"nuslerp_flatten": False, "nuslerp_row_wise": True}),
    ("nuslerp", {"has_base": False}),
    ("multislerp", {"has_base": False}),
    ("task_arithmetic", {"normalize": True, "lambda": 0.6}),
    ("ties", {"normalize": False, "rescale": True, "lambda": 1.2}),
    ("breadcrumbs", {"gamma": [0.1, 0, 0.15]}),
    ("sce", {"select_topk": 1}),
    ("model_stock", {"filter_wise": True}),
]
CASES = [(name, {}) for name in METHODS] + VARIANTS


def create_backend(block_size=5000, device=None):
    backend = Backend() if device is None else TorchBackend(torch.device(device))
    backend.block_size = block_size
    return backend


def create_inputs(name, overrides, dtype="F32", shape=SHAPE):
    """The arrays with the base first, whether there is a base, and the parameters."""
    method, rng = METHODS[name], np.random.default_rng(0)
    has_base, count = overrides.get("has_base", method.base != "ignored"), min(3, method.max_models)
    base, shared = rng.normal(0, 0.1, shape), rng.normal(0, 0.02, shape)
    arrays = [base] * has_base + [base + shared + rng.normal(0, 0.02 * (1 + index), shape) for index in range(count)]
    parameters = {p.name: [p.default] * count if p.per_model else p.default for p in method.parameters}
    parameters |= {key: value for key, value in (EXAMPLES | overrides).items() if key in parameters}
    parameters = {key: value[:count] if isinstance(value, list) else value for key, value in parameters.items()}
    return [np.asarray(array).astype(NUMPY_DTYPES[dtype]) for array in arrays], has_base, parameters


def merge(name, arrays, has_base, parameters, dtype="F32", backend=None, seed=0):
    group = TensorGroup(arrays, dtype, backend or create_backend(), has_base, dtype, (seed,))
    return METHODS[name].merge(group, parameters)


@pytest.mark.parametrize(("name", "overrides"), [case for case in CASES if case[0] not in references.RANDOM])
def test_method_equals_its_reference(name, overrides):
    arrays, has_base, parameters = create_inputs(name, overrides, "F64")
    expected = references.DETERMINISTIC[name](arrays[0] if has_base else None, np.stack(arrays[has_base:]), parameters)
    np.testing.assert_allclose(merge(name, arrays, has_base, parameters, "F64"), expected, atol=2e-6, rtol=0)


@pytest.mark.parametrize("name", references.RANDOM)
def test_random_method_drops_values_with_its_probabilities(name):
    (base, *models), _, parameters = create_inputs(name, {}, "F64")
    get_probabilities, elects_signs = references.RANDOM[name]
    # A model's mask doesn't depend on the other models, so giving them the weight 0 reveals it.
    one_hot = (parameters | {"weight": weights, "normalize": False} for weights in np.eye(3).tolist())
    vectors = np.stack([merge(name, [base, *models], True, settings, "F64") - base for settings in one_hot])
    is_kept, probabilities = vectors[0] != 0, get_probabilities(models[0] - base, parameters)
    for half in np.split(abs(models[0] - base).argsort(None)[1:], 2):
        assert is_kept.flat[half].mean() == pytest.approx(probabilities.flat[half].mean(), abs=0.015)
    assert abs(np.corrcoef(is_kept.ravel(), vectors[1].ravel() != 0)[0, 1]) < 0.03
    ratio = abs(models[0] - base).sum() / abs(models[0] - base)[is_kept].sum()
    np.testing.assert_allclose(vectors[0], (models[0] - base) * is_kept * ratio, atol=1e-12)
    expected = references.add_task_vectors(base, vectors, parameters, elects_signs)
    np.testing.assert_allclose(merge(name, [base, *models], True, parameters, "F64"), expected, atol=1e-12)
    assert not np.allclose(merge(name, [base, *models], True, parameters, "F64", seed=1), expected)


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32"])
@pytest.mark.parametrize(("name", "overrides"), CASES)
def test_bytes_do_not_depend_on_the_backend_or_the_block_size(name, overrides, dtype):
    inputs = create_inputs(name, overrides, dtype)
    originals = [array.copy() for array in inputs[0]]
    expected = merge(name, *inputs, dtype)
    actual = merge(name, *inputs, dtype, create_backend(17_000, "cuda" if torch.cuda.is_available() else "cpu"))
    assert (expected.dtype, expected.shape) == (NUMPY_DTYPES[dtype], SHAPE) and actual.tobytes() == expected.tobytes()
    np.testing.assert_array_equal(inputs[0], originals)


@pytest.mark.parametrize("shape", [(), (1,), (7,), (5, 1), (3, 4, 5)])
@pytest.mark.parametrize(("name", "overrides"), CASES)
def test_identical_models_of_any_shape_merge_to_themselves(name, overrides, shape):
    arrays, has_base, parameters = create_inputs(name, overrides | {"scale": [1], "weight": [0.5, 0.5, 0]}, shape=shape)
    for array in (arrays[0], np.zeros(shape, np.float32)):
        result = merge(name, [array] * len(arrays), has_base, parameters)
        assert result.shape == shape
        np.testing.assert_allclose(result, array, rtol=1e-5)


@pytest.mark.parametrize("name", METHODS)
def test_nan_in_a_model_is_refused(name):
    arrays, has_base, parameters = create_inputs(name, {}, shape=(8, 8))
    arrays[-1][2, 3] = np.nan
    with pytest.raises(FloatingPointError):
        merge(name, arrays, has_base, parameters)


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("linear", {"weight": [0, 3, 0]}, 1),
        ("slerp", {"t": 0}, 0),
        ("slerp", {"t": 1}, 1),
        ("passthrough", {"scale": [1]}, 0),
        ("ties", {"weight": [0, 0, 0]}, 0),
        ("dare_linear", {"lambda": 0}, 0),
        ("nearswap", {"t": 0}, 0),
        ("sce", {"select_topk": 0}, 0),
    ],
)
def test_input_that_is_said_to_be_copied_is_the_result(name, overrides, expected):
    arrays, has_base, parameters = create_inputs(name, overrides)
    assert METHODS[name].find_copied_input(parameters, len(arrays), has_base) == expected
    np.testing.assert_array_equal(merge(name, arrays, has_base, parameters), arrays[expected])
    assert METHODS[name].find_copied_input(create_inputs(name, {})[2], len(arrays), has_base) is None


@pytest.mark.parametrize("margin", [selection._MARGIN, 0], ids=["bracket holds", "bracket misses"])
@pytest.mark.parametrize("level_count", [3, 10**6])
@pytest.mark.parametrize("prefer_last", [False, True])
def test_selection_equals_a_stable_sort(prefer_last, level_count, margin, monkeypatch):
    monkeypatch.setattr(selection, "_MARGIN", margin)
    keys = np.random.default_rng(0).integers(0, level_count, SHAPE).astype(np.float32)
    group = TensorGroup([keys], "F32", create_backend())
    order = keys.argsort(None, stable=True)[::-1] if prefer_last else (-keys).argsort(None, stable=True)
    for count in (0, 1, 100, keys.size // 2, keys.size - 1, keys.size):
        mask = selection.select_largest(group, lambda rows: group.read_input(0, rows), count, prefer_last)
        np.testing.assert_array_equal(mask.ravel(), np.isin(np.arange(keys.size), order[:count]) & (keys.ravel() > 0))


@pytest.mark.parametrize("dtype", ["BF16", "F16"])
def test_rounding_to_the_working_dtype_equals_a_cast(dtype):
    # Every float32 in [1, 2) whose last 8 bits are 0 or 1, which includes each tie and its neighbour.
    values = (np.float32(1).view(np.uint32) + (np.arange(1 << 15, dtype=np.uint32) << 8) + np.uint32([[0], [1]])).view(
        "f4"
    )
    rounded = TensorGroup([values], "F32", create_backend(), working_dtype=dtype).round_to_working_dtype(values)
    np.testing.assert_array_equal(rounded, values.astype(NUMPY_DTYPES[dtype]).astype(np.float32))
