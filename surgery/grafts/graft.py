"""A graft's specification, and the record that attaches it."""

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import msgspec
import torch
from torch import Tensor, nn

from ledger import Json, Record, Refused, StrPath, UsageError
from surgery.architectures.adapter import ArchitectureAdapter
from surgery.data.digests import compute_digest
from surgery.grafts import basis_maps
from surgery.grafts.donor import DonorModel
from surgery.models import graft_storage
from surgery.models.language_model import VersionedLanguageModel
from surgery.runtime.modes import use_mode
from surgery.runtime.tensors import to_torch

_MAX_WIDTH = 2**18


@dataclass(frozen=True)
class Graft:
    """A feed-forward network beside the host's own at each of `layers`. Call it on a tracked model to attach it.

    Raises:
        UsageError: A field is out of range, or conflicts with another.
    """

    layers: Sequence[int]
    donor: StrPath | None = None
    """A directory or a Hub id. Without one the networks are new, with `width` neurons each."""
    donor_layers: Sequence[int] | None = None
    """By default, those at the same relative depth in the donor."""
    text: str | None = field(default=None, repr=False)
    """Fit linear maps into and out of the donor's basis on this text."""
    maps: Literal["fitted", "random", "none"] | None = None
    """By default `fitted` if there is text, and otherwise `none`. Random maps are for training."""
    width: int | None = None
    noise: bool = False
    """Replace each of the donor's tensors with Gaussian noise of the same norm. The maps stay the same."""
    name: str = "graft"
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("layers", "donor_layers"):
            if (layers := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(map(operator.index, layers)))
        object.__setattr__(self, "maps", self.maps or ("none" if self.text is None else "fitted"))
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,39}", self.name) or hasattr(graft_storage.GraftDict(), self.name):
            raise UsageError(f"name={self.name!r} isn't a valid graft name: use up to 40 letters, digits, - and _")
        if not self.layers or len(set(self.layers)) < len(self.layers):
            raise UsageError(f"layers must be one or more distinct layers, not {list(self.layers)}")
        if self.donor_layers is not None and len(self.donor_layers) != len(self.layers):
            raise UsageError(f"there are {len(self.layers)} layers and {len(self.donor_layers)} donor layers")
        if (self.donor is None) == (self.width is None):
            raise UsageError("give exactly one of `donor` and `width`, the size of a new feed-forward network")
        if self.width is not None and not 1 <= self.width <= _MAX_WIDTH:
            raise UsageError(f"width must be from 1 to {_MAX_WIDTH:,} neurons, not {self.width:,}")
        if self.donor is None and (self.noise or self.maps != "none" or self.donor_layers):
            raise UsageError("`noise`, `maps` and `donor_layers` need a `donor`")
        if self.maps not in ("fitted", "random", "none") or (self.maps == "fitted") != (self.text is not None):
            raise UsageError(f"maps must be fitted with `text`, or random or none without it, not {self.maps!r}")

    @cached_property
    def donor_model(self) -> DonorModel:
        if self.donor is None:
            raise UsageError("this graft has no donor")
        return DonorModel(self.donor)

    def describe(self) -> Json:
        """The public details of a record or declaration."""
        common = {"graft": self.name, "layers": list(self.layers), "seed": self.seed}
        if self.donor is None:
            return common | {"width": self.width}
        # Not its origin, which changes with each note in a tracked donor's ledger, and is in the certificates.
        donor = {"name": self.donor_model.files.name, "state": self.donor_model.files.state.digest}
        layers = None if self.donor_layers is None else list(self.donor_layers)
        return common | {"donor": donor, "donor_layers": layers, "maps": self.maps, "noise": self.noise}

    def pair_layers(self, host: ArchitectureAdapter) -> dict[int, int]:
        """Each host layer's donor layer."""
        depth = len(self.donor_model.adapter.layers)
        defaults = [(2 * layer + 1) * depth // (2 * len(host.layers)) for layer in self.layers]
        return dict(zip(self.layers, self.donor_layers or defaults, strict=True))

    def validate_against(self, tracked_model: VersionedLanguageModel) -> None:
        """Raise `UsageError` or `Unsupported` if the graft can't be attached to this host."""
        if self.name in graft_storage.list_grafts(tracked_model.ledger.state(tracked_model.follow_head())):
            raise UsageError(f"there is a graft named {self.name} already: give this one another name")
        self._require_compatible(tracked_model.adapter)

    def _require_compatible(self, host: ArchitectureAdapter) -> None:
        for layer in self.layers:
            graft_storage.get_ffn_path(host, layer)
        if self.donor is None:
            return
        donor = self.donor_model.adapter
        for layer in self.pair_layers(host).values():
            if not 0 <= layer < len(donor.layers):
                raise UsageError(f"the donor has no layer {layer}: it has 0 to {len(donor.layers) - 1}")
            graft_storage.get_ffn_path(donor, layer)
        if self.maps == "none" and donor.hidden_size != host.hidden_size:
            raise UsageError(
                f"the donor's width is {donor.hidden_size} and the host's is {host.hidden_size}: "
                "give text on which to fit maps between them"
            )

    def build_tensors(self, tracked_model: VersionedLanguageModel) -> dict[str, Tensor]:
        """The tensors that attaching would store, named like `7.body.up.weight`."""
        self._require_compatible(tracked_model.adapter)
        host, generator = tracked_model.adapter, torch.Generator().manual_seed(self.seed)
        tensors = self._build_maps(tracked_model, generator)
        for layer in self.layers:
            if self.donor is None:
                body = _initialize_network(host.hidden_size, self.width or 0, generator)
            else:
                body = self.donor_model.read_tensors(self.pair_layers(host)[layer])
            for role, value in body.items():
                tensors[f"{layer}.body.{role}"] = _sample_noise_like(value, generator) if self.noise else value
            tensors[f"{layer}.router.weight"] = torch.zeros(host.hidden_size)
            tensors[f"{layer}.router.bias"] = torch.zeros(1)
        return tensors

    def __call__(self, tracked_model: VersionedLanguageModel) -> Record:
        """Attach the graft to `tracked_model` with its gates closed, and return the new record.

        Raises:
            UsageError: The name is taken, a layer doesn't exist, or the widths differ and there are no maps.
            Unsupported: A layer of the host or the donor has no dense FFN.
            UncommittedChanges: The model has changes in memory.
            Refused: Attaching it would change a logit.
        """
        repository, base, host = tracked_model.ledger, tracked_model.require_committed(), tracked_model.adapter
        tracked_model.require_writable()
        self.validate_against(tracked_model)
        tensors = self.build_tensors(tracked_model)
        pairs = {} if self.donor is None else self.pair_layers(host)
        activation, transposed = "gelu", False
        if pairs:
            activation, transposed = self.donor_model.activation, self.donor_model.is_transposed(pairs[self.layers[0]])
        description = graft_storage.GraftDescription(1, tuple(self.layers), len(host.layers), activation, transposed)
        with use_mode(host.model, training=False):
            _require_identical_logits(host, graft_storage.build_graft(host, description, tensors))
        certified = {
            f"{layer}.body.{role}": source
            for layer in (() if self.noise else pairs)
            for role, source in self.donor_model.get_sources(pairs[layer]).items()
        }
        origin = "noise" if self.noise else self.donor_model.files.origin if pairs else "new networks"
        message = f"graft {origin} at layer{'s' * (len(self.layers) > 1)} {', '.join(map(str, self.layers))}"
        details = self.describe() | ({"donor_layers": list(pairs.values())} if pairs else {})
        description_path, weights_path = graft_storage.get_graft_paths(self.name)
        with repository.change(message, kind="graft", details=details, base=base) as change:
            change.write_file(description_path, msgspec.json.encode(description) + b"\n")
            for name, value in tensors.items():
                stored_name = f"{graft_storage.GRAFTS_PREFIX}.{self.name}.{name}"
                if name in certified:
                    change.copy(stored_name, certified[name], weights_path)
                else:
                    change.put(stored_name, value, weights_path)
        tracked_model.load(change.record, discard=False)
        return change.record

    def _build_maps(self, tracked_model: VersionedLanguageModel, generator: torch.Generator) -> dict[str, Tensor]:
        host, text = tracked_model.adapter, self.text
        if self.maps == "random":
            empty = torch.empty(self.donor_model.adapter.hidden_size, host.hidden_size)
            read = nn.init.orthogonal_(empty, generator=generator)
            maps = {"read": read, "write": read.T}
            return {f"{layer}.body.{role}.weight": maps[role].clone() for layer in self.layers for role in maps}
        if text is None:
            return {}
        pairs = self.pair_layers(host)
        sealed = tracked_model.ledger.cached(
            f"graft maps {compute_digest([self.donor_model.files.state.digest, pairs, text])}",
            tracked_model.require_committed().state,
            lambda: (basis_maps.fit_maps(host, tracked_model.tokenizer, self.donor_model, pairs, text), {}),
        )
        return {name: to_torch(value) for name, value in sealed.arrays.items()}


def _initialize_network(hidden_size: int, width: int, generator: torch.Generator) -> Mapping[str, Tensor]:
    shapes = {"up.weight": (width, hidden_size), "down.weight": (hidden_size, width)}
    return {role: torch.randn(shape, generator=generator) / shape[1] ** 0.5 for role, shape in shapes.items()}


def _sample_noise_like(value: Tensor, generator: torch.Generator) -> Tensor:
    noise = torch.randn(value.shape, generator=generator)
    return (noise * float(value.double().norm() / noise.double().norm())).to(value.dtype)


@torch.no_grad()
def _require_identical_logits(host: ArchitectureAdapter, graft: nn.Module) -> None:
    """A closed gate times an infinite output is NaN, so the logits are compared."""
    tokens = torch.arange(2, 10, device=host.model.device)[None]
    before = host.model(tokens, use_cache=False).logits
    with graft_storage.attach_temporarily(host, graft):
        after = host.model(tokens, use_cache=False).logits
    if not torch.equal(before, after):
        raise Refused("attaching the graft would change the logits: its output or the host's isn't finite")
