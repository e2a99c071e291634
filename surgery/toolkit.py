"""The building blocks for tools on top of surgery, such as the scanner. Each is imported on first use.

Unlike the names in `surgery`, these may change at any release.
"""

__lazy_modules__ = [
    "surgery.architectures.adapter",
    "surgery.architectures.components",
    "surgery.architectures.experts",
    "surgery.architectures.registry",
    "surgery.data.facts",
    "surgery.data.tables",
    "surgery.data.tokenization",
    "surgery.data.validation",
    "surgery.evaluation.metrics",
    "surgery.evaluation.statistics",
    "surgery.models.graft_modules",
    "surgery.models.neurons",
    "surgery.models.versioned",
    "surgery.runtime.acceleration",
    "surgery.runtime.sequences.attention",
    "surgery.runtime.sequences.batching",
    "surgery.runtime.devices",
    "surgery.runtime.distributed",
    "surgery.runtime.modes",
    "surgery.runtime.partial_forward",
    "surgery.runtime.sequences.prefix_tree",
    "surgery.runtime.runner",
    "surgery.runtime.sites",
]

from surgery.architectures.adapter import ArchitectureAdapter
from surgery.architectures.components import Layer
from surgery.architectures.experts import Route, RoutedExperts
from surgery.architectures.registry import create_adapter
from surgery.data.facts import Phrase
from surgery.data.tables import read_table, read_text
from surgery.data.tokenization import TextEncoder, Tokens
from surgery.data.validation import convert_all_rows
from surgery.evaluation.metrics import compute_window_losses
from surgery.evaluation.statistics import estimate_mean
from surgery.models.graft_modules import GraftLayer
from surgery.models.neurons import FfnId, StoredNeurons
from surgery.models.versioned import VersionedModel
from surgery.runtime.acceleration import use_fast_kernels
from surgery.runtime.devices import Device, require_float32
from surgery.runtime.distributed import SINGLE_PROCESS, ProcessGroup
from surgery.runtime.modes import freeze_model, use_mode, use_seed
from surgery.runtime.partial_forward import capture_activations
from surgery.runtime.runner import ForwardPass, ModelRunner
from surgery.runtime.sequences.attention import Attention, PrefixCache, TreeAttention
from surgery.runtime.sequences.batching import pad_rows, require_context_length, split_batches, split_windows
from surgery.runtime.sequences.prefix_tree import BatchLayout, Nodes, PrefixTree
from surgery.runtime.sites import Site, get_state

__all__ = [
    "SINGLE_PROCESS",
    "ArchitectureAdapter",
    "Attention",
    "BatchLayout",
    "Device",
    "FfnId",
    "ForwardPass",
    "GraftLayer",
    "Layer",
    "ModelRunner",
    "Nodes",
    "Phrase",
    "PrefixCache",
    "PrefixTree",
    "ProcessGroup",
    "Route",
    "RoutedExperts",
    "Site",
    "StoredNeurons",
    "TextEncoder",
    "Tokens",
    "TreeAttention",
    "VersionedModel",
    "capture_activations",
    "compute_window_losses",
    "convert_all_rows",
    "create_adapter",
    "estimate_mean",
    "freeze_model",
    "get_state",
    "pad_rows",
    "read_table",
    "read_text",
    "require_context_length",
    "require_float32",
    "split_batches",
    "split_windows",
    "use_fast_kernels",
    "use_mode",
    "use_seed",
]
