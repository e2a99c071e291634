"""Change a tracked model's weights, with every change judged before it is written and recorded in the ledger.

The API is the names below. Each is imported on first use, so that a command loads only what it needs.
"""

__lazy_modules__ = [
    "surgery.ablation",
    "surgery.api",
    "surgery.data.datasets",
    "surgery.data.fact_files",
    "surgery.data.facts",
    "surgery.data.neuron_lists",
    "surgery.data.validation",
    "surgery.editing.gate.verdict",
    "surgery.editing.results",
    "surgery.editing.settings",
    "surgery.errors",
    "surgery.evaluation.comparison",
    "surgery.evaluation.metrics",
    "surgery.evaluation.scores",
    "surgery.gguf.export",
    "surgery.gguf.matching",
    "surgery.gguf.results",
    "surgery.grafts.alignment",
    "surgery.grafts.graft",
    "surgery.grafts.opening",
    "surgery.integrations.trainer",
    "surgery.memory.store",
    "surgery.memory.trunk",
    "surgery.merging.adapters.extraction",
    "surgery.merging.adapters.folding",
    "surgery.models.graft_modules",
    "surgery.models.specimen",
    "surgery.parity.gate",
    "surgery.parity.paths",
    "surgery.parity.results",
    "surgery.transplant.assembler",
    "surgery.transplant.calibration",
    "surgery.transplant.merges.api",
    "surgery.transplant.plan",
    "surgery.trials.arms",
    "surgery.trials.graft_trial",
    "surgery.trials.interventions",
    "surgery.trials.results",
    "surgery.trials.schedules",
    "surgery.trials.training",
    "surgery.trials.trial",
]

from surgery.ablation import ablate
from surgery.api import InstalledFact, TrackedModel, open
from surgery.data.datasets import read_windows, windows
from surgery.data.fact_files import read_cases, read_controls, read_facts
from surgery.data.facts import Case, Control, Fact
from surgery.data.neuron_lists import read_neurons
from surgery.data.validation import InvalidRows
from surgery.editing.gate.verdict import Verdict
from surgery.editing.results import EditResult, GateRefused
from surgery.editing.settings import Gate, Settings
from surgery.errors import UncommittedChanges, Unsupported
from surgery.evaluation.comparison import Comparison, compare
from surgery.evaluation.metrics import Metric
from surgery.evaluation.scores import Scores
from surgery.gguf.export import export_gguf
from surgery.gguf.matching import BaseMismatch
from surgery.gguf.results import ExportRefused, ExportResult
from surgery.grafts.alignment import Alignment, alignment
from surgery.grafts.graft import Graft
from surgery.grafts.opening import opening
from surgery.integrations.trainer import LedgerCallback
from surgery.memory.store import Memory, Recalled
from surgery.memory.trunk import Trunk
from surgery.merging.adapters.extraction import ExtractionResult, extract_adapter
from surgery.merging.adapters.folding import AdapterMergeResult, merge_adapter
from surgery.models.graft_modules import Gated, Router
from surgery.models.specimen import Specimen
from surgery.parity.gate import check_parity
from surgery.parity.paths import warm_path
from surgery.parity.results import Parity, ParityRefused
from surgery.transplant.assembler import Transplant, assemble
from surgery.transplant.calibration import Calibration, calibrate
from surgery.transplant.merges.api import merge, plan_merge
from surgery.transplant.plan import TransplantPlan, plan_transplant
from surgery.trials.arms import Arm, Conditions
from surgery.trials.graft_trial import graft_trial
from surgery.trials.interventions import AblateNeurons, EditFacts, RunRecipe
from surgery.trials.results import TrialResult
from surgery.trials.schedules import (
    AfterBackward,
    AfterStep,
    BeforeLoss,
    ScaleGradients,
    Schedule,
    SetLearningRate,
    SetLossScale,
)
from surgery.trials.training import Training, train
from surgery.trials.trial import Trial

__all__ = [
    "AblateNeurons",
    "AdapterMergeResult",
    "AfterBackward",
    "AfterStep",
    "Alignment",
    "Arm",
    "BaseMismatch",
    "BeforeLoss",
    "Calibration",
    "Case",
    "Comparison",
    "Conditions",
    "Control",
    "EditFacts",
    "EditResult",
    "ExportRefused",
    "ExportResult",
    "ExtractionResult",
    "Fact",
    "Gate",
    "GateRefused",
    "Gated",
    "Graft",
    "InstalledFact",
    "InvalidRows",
    "LedgerCallback",
    "Memory",
    "Metric",
    "Parity",
    "ParityRefused",
    "Recalled",
    "Router",
    "RunRecipe",
    "ScaleGradients",
    "Schedule",
    "Scores",
    "SetLearningRate",
    "SetLossScale",
    "Settings",
    "Specimen",
    "TrackedModel",
    "Training",
    "Transplant",
    "TransplantPlan",
    "Trial",
    "TrialResult",
    "Trunk",
    "UncommittedChanges",
    "Unsupported",
    "Verdict",
    "ablate",
    "alignment",
    "assemble",
    "calibrate",
    "check_parity",
    "compare",
    "export_gguf",
    "extract_adapter",
    "graft_trial",
    "merge",
    "merge_adapter",
    "open",
    "opening",
    "plan_merge",
    "plan_transplant",
    "read_cases",
    "read_controls",
    "read_facts",
    "read_neurons",
    "read_windows",
    "train",
    "warm_path",
    "windows",
]
