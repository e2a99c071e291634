"""The gate for an export. It runs the whole model on the values that the output file would hold."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from surgery.data.facts import Control, Fact
from surgery.editing.context import EditContext
from surgery.editing.gate.answers import check_facts, find_control_forms
from surgery.editing.gate.verdict import Verdict
from surgery.editing.settings import Gate
from surgery.editing.statistics.reference_corpus import collect_texts
from surgery.errors import Unsupported
from surgery.evaluation.divergence import compare_logits
from surgery.evaluation.predictions import compute_logits
from surgery.gguf.base_file import EncodedTensor
from surgery.gguf.mapping import OUTPUT_NAME
from surgery.gguf.matching import BaseMatch
from surgery.gguf.quantisation import dequantise_bytes
from surgery.gguf.results import METRICS
from surgery.models.revision import LoadedRevision
from surgery.models.stored_views import map_stored_views
from surgery.runtime.distributed import ProcessGroup


class ExportGate:
    """Judges candidates for one export. It overwrites the weights of `loaded`, which must be at the exported revision.

    Attributes:
        facts: Those that hold at that revision, before quantisation.
    """

    def __init__(
        self, loaded: LoadedRevision, match: BaseMatch, gate: Gate, facts: Sequence[Fact], controls: Sequence[Control]
    ) -> None:
        self._loaded, self._match = loaded, match
        self._criteria = tuple(criterion for criterion in gate.criteria if criterion.metric in METRICS)
        model = loaded.model.float()
        # A file may hold a tied output layer a second time, in another type.
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings().weight
        head.weight = nn.Parameter(head.weight.clone(), False) if OUTPUT_NAME in match.mappings else embedding
        self._views = map_stored_views(loaded.adapter, loaded.tensors)

        context = self._create_context()
        self.facts = [fact for fact, status in zip(facts, check_facts(context, facts), strict=True) if status.holds]
        target_forms = find_control_forms(context, controls)
        texts = collect_texts(context.exact, context.encoder, None, 0).tolist()
        self._rows = [context.encoder.prefix_tokens + tuple(text) for text in texts]
        self._target_logits = self._compute_logits(context)

        for name in (name for name, mapping in match.mappings.items() if mapping.has_changed):
            self._load_tensor(name, match.read_converted(name, at_base=True))
        base_logits = self._compute_logits(self._create_context())

        for name in match.mappings:
            self._load_tensor(name, match.file.read_values(name))
        context = self._create_context()
        self._base_divergence = self._measure_divergence(base_logits, context)
        # A control that the base file's own quantisation has broken isn't the export's to keep.
        forms = zip(controls, target_forms, find_control_forms(context, controls), strict=True)
        self._controls = {control: kept for control, first, second in forms if (kept := first.keys() & second.keys())}

    def evaluate(self, replaced: Mapping[str, EncodedTensor]) -> Verdict:
        """Judge the base file with `replaced`, which has every changed tensor."""
        for name, tensor in replaced.items():
            self._load_tensor(name, dequantise_bytes(tensor.data, tensor.dtype, self._match.file.tensors[name].shape))
        context = self._create_context()
        statuses = check_facts(context, self.facts, whole=True)
        missed = tuple(fact for fact, status in zip(self.facts, statuses, strict=True) if not status.holds)
        forms = zip(self._controls.items(), find_control_forms(context, list(self._controls)), strict=True)
        broken = tuple(control for (control, before), after in forms if before - after.keys())
        drift = self._measure_divergence(self._target_logits, context) - self._base_divergence
        fact_count = max(1, len(self.facts))
        figures = {
            "installed": 1 - len(missed) / fact_count,
            "controls": 1 - len(broken) / max(1, len(self._controls)),
            "drift": drift if math.isfinite(drift) else None,
            "loops": sum(status.loops for status in statuses) / fact_count,
            "stops": 1 - sum(not status.has_ended for status in statuses) / fact_count,
        }
        return Verdict(figures, self._criteria, missed, broken=broken)

    def _load_tensor(self, name: str, values: Tensor) -> None:
        mapping = self._match.mappings[name]
        if name == OUTPUT_NAME:
            destinations = [self._loaded.model.get_output_embeddings().weight.detach()]
        elif unloaded := [tensor.name for tensor in mapping.target.tensors if tensor.name not in self._views]:
            raise Unsupported(f"transformers doesn't load {unloaded[0]} as it is stored, so {name} can't be judged")
        else:
            destinations = [self._views[tensor.name].get_values() for tensor in mapping.target.tensors]
        mapping.layouts[0].copy_back(mapping.target, values, destinations)

    def _create_context(self) -> EditContext:
        """A runner may keep copies of weights, so each set of values gets its own."""
        return EditContext(self._loaded, ProcessGroup())

    def _compute_logits(self, context: EditContext) -> Tensor:
        starts = [len(context.encoder.prefix_tokens) + 2] * len(self._rows)
        indices, logits = map(torch.cat, zip(*compute_logits(context.exact, self._rows, starts), strict=True))
        return logits[indices.argsort()]

    def _measure_divergence(self, expected_logits: Tensor, context: EditContext) -> float:
        return float(compare_logits(expected_logits, self._compute_logits(context))[0].mean())
