"""The optimiser of an update's values."""

import torch
from torch import Tensor

# In units of the radius.
INITIAL_RATE, FINAL_RATE = 0.33, 0.05
MOMENTUM, SQUARE_DECAY = 0.6, 0.8
# An answer has converged when each of its tokens leads by this many nats.
MARGIN = 1.0


def get_learning_rate(step: int, step_count: int) -> float:
    return INITIAL_RATE + (FINAL_RATE - INITIAL_RATE) * step / step_count


class BoundedAdam:
    """Adam in whitened coordinates, with one step size for each value and a bound on its norm across the layers.

    Args:
        transforms: [layers, hidden, hidden], from whitened coordinates to values.
        radii: [values], the bounds.
    """

    def __init__(self, transforms: Tensor, radii: Tensor) -> None:
        self._transforms, self.radii = transforms, radii[None, :, None]
        self._coordinates = transforms.new_zeros(len(transforms), len(radii), transforms.shape[-1])
        self._mean, self._square = torch.zeros_like(self._coordinates), torch.zeros_like(self.radii)
        self._step_count = 0

    @property
    def values(self) -> Tensor:
        """[layers, values, hidden]"""
        return torch.bmm(self._coordinates, self._transforms)

    def step(self, value_gradient: Tensor, rate: Tensor | float) -> None:
        gradient = torch.bmm(value_gradient, self._transforms.mT)
        self._step_count += 1
        self._mean.lerp_(gradient, 1 - MOMENTUM)
        self._square.lerp_(gradient.square().sum((0, 2), keepdim=True), 1 - SQUARE_DECAY)
        norm = (self._square / (1 - SQUARE_DECAY**self._step_count)).sqrt() + 1e-12
        self._coordinates -= rate * self.radii * self._mean / (1 - MOMENTUM**self._step_count) / norm
        norms = torch.linalg.vector_norm(self._coordinates, dim=(0, 2), keepdim=True)
        self._coordinates *= (self.radii / norms).clamp(max=1)
