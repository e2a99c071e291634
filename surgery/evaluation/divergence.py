"""How two sets of logits differ."""

import torch
from torch import Tensor

_BLOCK_ROWS = 8  # Rows of logits in float64 at a time, which then stay in the CPU cache.


def compare_logits(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each row of [positions, vocabulary]: KL(first ‖ second), the largest error, and whether top-1 agrees."""
    parts = []
    for a, b in zip(first.split(_BLOCK_ROWS), second.split(_BLOCK_ROWS), strict=True):
        p, q = a.double().log_softmax(-1), b.double().log_softmax(-1)
        parts.append(((p.exp() * (p - q)).sum(-1).clamp(min=0), (a - b).abs().amax(-1), a.argmax(-1) == b.argmax(-1)))
    kl, error, agreement = (torch.cat(column) for column in zip(*parts, strict=True))
    return kl, error, agreement
