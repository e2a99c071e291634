import pytest
import torch

from surgery.runtime.numerics.kernels import FrozenLinear, Int8Linear

bytewise = pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="needs AVX2")
KINDS = [
    pytest.param(FrozenLinear, torch.float32, False, 1e-5, id="float32"),
    pytest.param(FrozenLinear, torch.float32, True, 1e-5, id="packed"),
    pytest.param(FrozenLinear, torch.bfloat16, True, 0.01, id="bfloat16"),
    pytest.param(Int8Linear, torch.float32, True, 0.03, id="bytewise", marks=bytewise),
]


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def worst_row(result, wanted):
    return ((result - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max()


def backward(linear, gradient):
    x = noise(*gradient.shape[:-1], linear.matrix.shape[1]).requires_grad_()
    return torch.autograd.grad(linear(x), x, gradient.to(linear.dtype))[0]


@pytest.mark.parametrize(("model_type", "dtype", "pack", "error"), KINDS)
def test_a_linear_follows_its_weight_for_tokens_of_any_size(model_type, dtype, pack, error):
    weight, bias, gradient = noise(96, 64).T, 1e-3 * noise(64), noise(1, 48, 64)
    x = noise(1, 48, 96) * torch.logspace(-3, 3, 48)[:, None]
    linear = model_type(weight, bias, dtype, pack)
    for _ in range(2):
        assert worst_row(linear(x), x @ weight.T + bias) < error
        assert worst_row(backward(linear, gradient), gradient @ weight) < error
        weight *= 2


@pytest.mark.parametrize(("model_type", "dtype", "pack", "error"), KINDS)
def test_only_a_int8_backward_pass_leaves_out_faint_tokens(model_type, dtype, pack, error):
    weight, gradient = noise(64, 96), noise(64, 64)
    gradient[::2] *= 1e-3
    gradient[1] *= 1e3
    linear = model_type(weight, None, dtype, pack)
    result = backward(linear, gradient)
    assert worst_row(result[1::2], gradient[1::2] @ weight) < error
    assert result[::2].any(1).tolist() == [model_type is not Int8Linear] * 32


@pytest.mark.parametrize(("model_type", "dtype", "pack", "error"), KINDS)
@pytest.mark.parametrize("spoiled", [1, 64])
def test_a_token_that_isnt_finite_stays_so(model_type, dtype, pack, error, spoiled):
    linear, x = model_type(noise(64, 64), None, dtype, pack), noise(64, 64)
    x[:spoiled, 5] = torch.nan
    for result in (linear(x), backward(linear, x)):
        assert result.isnan().all(1).tolist() == [True] * spoiled + [False] * (64 - spoiled)


@bytewise
def test_the_largest_bytes_dont_overflow():
    x = torch.tensor([[1.0], [-1.0], [0.0]]).expand(3, 256)
    assert torch.allclose(Int8Linear(torch.ones(16, 256), None, torch.float32, True)(x), 256 * x[:, :16], atol=1e-3)


@bytewise
def test_a_massive_input_doesnt_round_the_others_away():
    weight, x = noise(64, 96), noise(8, 96)
    x[:, 7], weight[:, 7] = 1000, weight[:, 7] / 1000
    assert worst_row(Int8Linear(weight, None, torch.float32, True)(x), x @ weight.T) < 0.03
