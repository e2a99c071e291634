"""Whether a donor writes in the directions that its host does, from the weights alone."""

from dataclasses import asdict, dataclass
from statistics import fmean

import torch
from torch import Tensor

from ledger import Displayable, Json, Refused, format_table
from surgery.grafts.graft import Graft
from surgery.models.language_model import VersionedLanguageModel

_SHUFFLE_COUNT = 19
_MAX_RANK = 64


@dataclass(frozen=True)
class LayerAlignment:
    layer: int
    donor_layer: int
    alignment: float
    chance: float
    luckiest: float
    """The highest alignment among the shuffles."""


@dataclass(frozen=True)
class Alignment(Displayable):
    """The result of `alignment`, over `rank` leading directions. `alignment` and `chance` are means over `layers`."""

    rank: int
    layers: tuple[LayerAlignment, ...]

    @property
    def alignment(self) -> float:
        return fmean(layer.alignment for layer in self.layers)

    @property
    def chance(self) -> float:
        return fmean(layer.chance for layer in self.layers)

    def to_json(self) -> Json:
        layers = [asdict(layer) for layer in self.layers]
        return {"alignment": self.alignment, "chance": self.chance, "rank": self.rank, "layers": layers}

    def __str__(self) -> str:
        return "\n".join(self.table())

    def table(self) -> list[str]:
        rows = [
            (row.layer, row.donor_layer, *(f"{value:.3f}" for value in (row.alignment, row.chance, row.luckiest)))
            for row in self.layers
        ]
        header = ("layer", "donor layer", "alignment", "chance", f"best of {_SHUFFLE_COUNT} shuffles")
        return format_table([header, *rows, ("mean", "", f"{self.alignment:.3f}", f"{self.chance:.3f}", "")])


def alignment(patient: VersionedLanguageModel, graft: Graft) -> Alignment:
    """Measure the RMS cosine of the principal angles between the two down-projections' leading output directions.

    The donor's directions pass through the graft's `write` map, if it has one. The chance level is the same metric with
    the donor's coordinates shuffled and their signs flipped, so both include whatever the map alone contributes.

    Args:
        patient: The host, from `surgery.open`. It isn't changed.
        graft: A graft with a donor.

    Returns:
        The alignment and its chance level at each of the graft's layers.

    Raises:
        UsageError: `graft` has no donor, or doesn't fit the host.
        Refused: A down-projection has too few independent output directions.
    """
    host, tensors, generator = patient.adapter, graft.build_tensors(patient), torch.Generator().manual_seed(0)
    rank = max(1, min(_MAX_RANK, min(host.hidden_size, graft.donor_model.adapter.hidden_size) // 8))
    layers = []
    for layer, donor_layer in graft.pair_layers(host).items():
        down = tensors[f"{layer}.body.down.weight"]
        host_basis = _compute_basis(host.get_ffn(layer).down.matrix.cpu(), rank)
        basis = _compute_basis(down.T if graft.donor_model.is_transposed(donor_layer) else down, rank)
        width = len(basis)
        shuffled = [
            basis[torch.randperm(width, generator=generator)] * torch.randn(width, 1, generator=generator).sign()
            for _ in range(_SHUFFLE_COUNT)
        ]
        bases = torch.stack([basis, *shuffled])
        if (write := tensors.get(f"{layer}.body.write.weight")) is not None:
            bases = torch.linalg.qr(write @ bases).Q
        observed, *baselines = ((host_basis.T @ bases).square().sum((1, 2)) / rank).sqrt().tolist()
        layers.append(LayerAlignment(layer, donor_layer, observed, fmean(baselines), max(baselines)))
    return Alignment(rank, tuple(layers))


def _compute_basis(matrix: Tensor, rank: int) -> Tensor:
    """The leading left singular vectors, [out, rank]."""
    values, vectors = torch.linalg.eigh(matrix.double() @ matrix.double().T)
    if not values[-rank] > 1e-12 * values[-1]:
        raise Refused(f"a down-projection has fewer than {rank} output directions, so it has no basis to compare")
    basis: Tensor = vectors[:, -rank:].float()
    return basis
