"""A signed history of a checkpoint's bytes, in which every change can be rolled back bit for bit.

The API is the names below. Each is imported on first use, so that a command loads only what it needs.
"""

__lazy_modules__ = [
    "ledger.api.creation",
    "ledger.api.repository",
    "ledger.api.trials",
    "ledger.core.numerics.arrays",
    "ledger.core.certificates",
    "ledger.core.chain",
    "ledger.core.changes",
    "ledger.core.criteria",
    "ledger.core.dtypes",
    "ledger.core.numerics.lowrank",
    "ledger.core.paths",
    "ledger.core.records",
    "ledger.core.segments",
    "ledger.core.state",
    "ledger.core.trials",
    "ledger.errors",
    "ledger.formats.checkpoint",
    "ledger.formats.gguf",
    "ledger.formats.loader_rules",
    "ledger.formats.model_files",
    "ledger.formats.output_directory",
    "ledger.operations.commits",
    "ledger.operations.diff.comparison",
    "ledger.operations.diff.entries",
    "ledger.operations.diff.result",
    "ledger.operations.donors",
    "ledger.operations.factors",
    "ledger.operations.pruning",
    "ledger.operations.shadows",
    "ledger.operations.status",
    "ledger.operations.verification",
    "ledger.remotes.rebase",
    "ledger.remotes.results",
    "ledger.report.lineage.graph",
    "ledger.signing.heads",
    "ledger.signing.keys",
    "ledger.storage.history",
    "ledger.storage.seals",
    "ledger.transaction.change",
    "ledger.utils.content",
    "ledger.utils.durable",
    "ledger.utils.notebook",
    "ledger.utils.paths",
    "ledger.utils.progress",
    "ledger.utils.text",
]

from ledger.api.creation import apply, clone, create, init, open
from ledger.api.repository import Ledger
from ledger.api.trials import (
    abort_attempt,
    conclude_attempt,
    declare_trial,
    read_trials,
    roll_back_own_changes,
    start_attempt,
)
from ledger.core.certificates import Assembly, Part, Source
from ledger.core.chain import Finding
from ledger.core.changes import Changed
from ledger.core.criteria import Criterion, find_unmet
from ledger.core.dtypes import BLOCK_DTYPES, DTYPES, count_bits
from ledger.core.numerics.arrays import NUMPY_DTYPES, Array, array_from_bytes, array_to_bytes, view_bytes
from ledger.core.numerics.lowrank import LOW_RANK_DTYPES, LowRank
from ledger.core.paths import LEDGER_DIRECTORY
from ledger.core.records import Record, format_commit_result
from ledger.core.segments import Json, Tensor, compute_sha256
from ledger.core.state import State
from ledger.core.trials import (
    ArmKind,
    Attempt,
    Declaration,
    DeclaredTrial,
    Estimate,
    Mismatch,
    format_metric_label,
    require_same_conditions,
)
from ledger.errors import (
    FormatError,
    IntegrityError,
    LedgerError,
    MissingBytes,
    ProvenanceError,
    Refused,
    SealError,
    StaleHead,
    UsageError,
)
from ledger.formats.checkpoint import find_configured_weights, list_checkpoint
from ledger.formats.gguf import GgufHeader, read_gguf_headers
from ledger.formats.loader_rules import WEIGHTS_INDEX_NAME, WEIGHTS_NAME, is_index
from ledger.formats.model_files import list_model_files
from ledger.formats.output_directory import create_directory, require_empty_directory
from ledger.operations.commits import validate_details
from ledger.operations.diff.comparison import diff
from ledger.operations.diff.entries import DiffEntry
from ledger.operations.diff.result import Diff
from ledger.operations.donors import Donor
from ledger.operations.factors import TensorFactors
from ledger.operations.pruning import PruneResult
from ledger.operations.shadows import Shadow, capture_states, shadow
from ledger.operations.status import Status
from ledger.operations.verification import Report, verify
from ledger.remotes.rebase import OverlapError
from ledger.remotes.results import PullResult, PushResult
from ledger.report.lineage.graph import Lineage
from ledger.signing.heads import forget_head
from ledger.signing.keys import Keyring
from ledger.storage.history import Revision
from ledger.storage.seals import Sealed, seal, unseal
from ledger.transaction.change import Change
from ledger.utils.content import map_parallel
from ledger.utils.durable import write_file
from ledger.utils.notebook import Displayable
from ledger.utils.paths import StrPath, require_outside
from ledger.utils.progress import track_progress
from ledger.utils.text import escape_text, format_count, format_size, format_table

__version__ = "0.2.0"

__all__ = [
    "BLOCK_DTYPES",
    "DTYPES",
    "LEDGER_DIRECTORY",
    "LOW_RANK_DTYPES",
    "NUMPY_DTYPES",
    "WEIGHTS_INDEX_NAME",
    "WEIGHTS_NAME",
    "ArmKind",
    "Array",
    "Assembly",
    "Attempt",
    "Change",
    "Changed",
    "Criterion",
    "Declaration",
    "DeclaredTrial",
    "Diff",
    "DiffEntry",
    "Displayable",
    "Donor",
    "Estimate",
    "Finding",
    "FormatError",
    "GgufHeader",
    "IntegrityError",
    "Json",
    "Keyring",
    "Ledger",
    "LedgerError",
    "Lineage",
    "LowRank",
    "Mismatch",
    "MissingBytes",
    "OverlapError",
    "Part",
    "ProvenanceError",
    "PruneResult",
    "PullResult",
    "PushResult",
    "Record",
    "Refused",
    "Report",
    "Revision",
    "SealError",
    "Sealed",
    "Shadow",
    "Source",
    "StaleHead",
    "State",
    "Status",
    "StrPath",
    "Tensor",
    "TensorFactors",
    "UsageError",
    "abort_attempt",
    "apply",
    "array_from_bytes",
    "array_to_bytes",
    "capture_states",
    "clone",
    "compute_sha256",
    "conclude_attempt",
    "count_bits",
    "create",
    "create_directory",
    "declare_trial",
    "diff",
    "escape_text",
    "find_configured_weights",
    "find_unmet",
    "forget_head",
    "format_commit_result",
    "format_count",
    "format_metric_label",
    "format_size",
    "format_table",
    "init",
    "is_index",
    "list_checkpoint",
    "list_model_files",
    "map_parallel",
    "open",
    "read_gguf_headers",
    "read_trials",
    "require_empty_directory",
    "require_outside",
    "require_same_conditions",
    "roll_back_own_changes",
    "seal",
    "shadow",
    "start_attempt",
    "track_progress",
    "unseal",
    "validate_details",
    "verify",
    "view_bytes",
    "write_file",
]
