"""The ways in which llama.cpp's converter may have made a GGUF tensor from stored ones. `matching` proves which."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor

import ledger
from surgery.errors import Unsupported
from surgery.gguf.base_file import BaseFile

EMBEDDING_NAME, OUTPUT_NAME = "token_embd.weight", "output.weight"
# The converter computes these from the config.
_COMPUTED_NAME = re.compile(r"rope_(freqs|factors_long|factors_short)\.weight")
_EXPERT_NUMBER = re.compile(r"(?<=\.experts)\.(\d+)(?=\.)")
_FUSED_EXPERTS = re.compile(r"(experts\.gate_up_proj|block_sparse_moe\.input_linear)(\.weight)?$")
_MAX_BLOCK_COUNT = 4096


class Sources(NamedTuple):
    """The stored tensors that one GGUF tensor is made from: one, or one for each expert."""

    tensors: tuple[ledger.Tensor, ...]
    half: int | None = None
    """Which half of the rows of a fused gate and up projection."""

    @property
    def value(self) -> object:
        """What makes two sources the same, whatever they are called."""
        return tuple(tensor.value for tensor in self.tensors), self.half


class Layout(NamedTuple):
    """A GGUF tensor has the elements of the view `rearrange(stored)`, in order, plus `offset`."""

    rearrange: Callable[[Tensor], Tensor]
    offset: float = 0

    def convert(self, sources: Sources, stored: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor | None:
        """The float32 GGUF tensor of `shape` for these `stored` values, or None if they don't fit it."""
        try:
            views = self._get_views(sources, stored)
        except (RuntimeError, IndexError):  # The shape has too few dimensions, or isn't a whole number of heads.
            return None
        fits_rows = len(shape) == 1 or all(view.squeeze().shape[-1:] == shape[-1:] for view in views)
        if not fits_rows or sum(view.numel() for view in views) != math.prod(shape):
            return None
        values = torch.stack(views).reshape(shape).float()
        return values + self.offset if self.offset else values

    def copy_back(self, sources: Sources, values: Tensor, destinations: Sequence[Tensor]) -> None:
        """The inverse of `convert`: write a GGUF tensor's `values` into tensors of the stored shapes."""
        for view, part in zip(self._get_views(sources, destinations), values.view(len(destinations), -1), strict=True):
            view.copy_(part.view(view.shape)).sub_(self.offset)

    def _get_views(self, sources: Sources, stored: Sequence[Tensor]) -> list[Tensor]:
        return [self.rearrange(x if sources.half is None else x.chunk(2, -2)[sources.half]) for x in stored]


def list_layouts(name: str, shape: tuple[int, ...], config: Any) -> Iterator[Layout]:
    """The layouts that the GGUF tensor `name` has in one architecture or another."""
    role, head_count = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2], 1
    if role in ("attn_q", "attn_k", "attn_qkv"):
        key_head_count = getattr(config, "num_key_value_heads", None) if role == "attn_k" else None
        head_count = key_head_count or config.num_attention_heads
    # Gemma 3 drops the rows that are no token.
    yield Layout(lambda x: x[: shape[0]] if name in (EMBEDDING_NAME, OUTPUT_NAME) else x)
    if role in ("attn_q", "attn_k"):  # Llama: the two halves of each head's rows are interleaved for ggml's RoPE.
        yield Layout(lambda x: x.unflatten(0, (head_count, 2, -1)).transpose(1, 2))
    if role == "attn_qkv":  # GPT-NeoX: from q, k and v of each head to the heads of q, k and v.
        yield Layout(lambda x: x.unflatten(0, (head_count, 3, -1)).transpose(0, 1))
    if len(shape) > 1:  # GPT-2's Conv1D.
        yield Layout(lambda x: x.mT)
    elif role.endswith("norm"):  # Gemma scales by 1 + weight.
        yield Layout(lambda x: x, 1)


class NameMap:
    """Translates stored names into those of one GGUF file."""

    def __init__(self, file: BaseFile, layer_count: int) -> None:
        """The model's `layer_count` layers are translated even if the file has fewer, so that their absence shows."""
        name = file.get_string("general.architecture")
        architecture = next((key for key, known in gguf.MODEL_ARCH_NAMES.items() if known == name), None)
        if architecture not in gguf.MODEL_TENSORS:
            raise Unsupported(f"{file.path} has the architecture {name!r}, which the gguf package doesn't know")
        block_count = min(max(file.get_integer(f"{name}.block_count") or 0, layer_count), _MAX_BLOCK_COUNT)
        self._map, self._file = gguf.get_tensor_name_map(architecture, block_count), file
        self.weight_names = [name for name in file.tensors if not _COMPUTED_NAME.fullmatch(name)]

    def group_sources(self, tensors: Mapping[str, ledger.Tensor]) -> tuple[dict[str, Sources], list[ledger.Tensor]]:
        """The sources of each GGUF name that `tensors` translate to, and the tensors that translate to none."""
        groups: dict[tuple[str, int | None], dict[int, ledger.Tensor]] = defaultdict(dict)
        unmapped = []
        for stored_name, tensor in tensors.items():
            expert = _EXPERT_NUMBER.search(stored_name)
            if not (targets := self._translate_name(_EXPERT_NUMBER.sub("", stored_name))):
                unmapped.append(tensor)
            for target in targets:
                groups[target][int(expert[1]) if expert else 0] = tensor
        sources = {
            name: Sources(tuple(group[index] for index in sorted(group)), half)
            for (name, half), group in groups.items()
        }
        # Either side may hold a tied output layer as a second copy of the embedding.
        if embedding := sources.get(EMBEDDING_NAME):
            output = sources.setdefault(OUTPUT_NAME, embedding)
            if OUTPUT_NAME not in self._file.tensors and output.value == embedding.value:
                del sources[OUTPUT_NAME]
        return sources, unmapped

    def _translate_name(self, stored_name: str) -> list[tuple[str, int | None]]:
        """Each GGUF name, with the half of the stored tensor that it takes."""
        name = stored_name.replace("language_model.", "")
        name = re.sub(r"^model\.(.*)\.block_sparse_moe\.experts\.(w\d)", r"\1.feed_forward.experts.\2", name)
        if _FUSED_EXPERTS.search(name) and (layer := re.search(r"\.(\d+)\.", name)):
            if (fused_name := f"blk.{layer[1]}.ffn_gate_up_exps.weight") in self._file.tensors:
                return [(fused_name, None)]
            return [(f"blk.{layer[1]}.ffn_{role}_exps.weight", half) for half, role in enumerate(("gate", "up"))]
        stem, suffix = name.rsplit(".", 1) if name.endswith((".weight", ".bias")) else (name, "weight")
        translated = self._map.get_name(stem) or self._map.get_name(f"model.{stem}")
        return [(f"{translated}.{suffix}", None)] if translated and not name.endswith("inv_freq") else []
