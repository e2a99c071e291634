"""`export_gguf`: match the base file, raise the changed tensors' precision until the gate passes, write and record."""

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch

import ledger
from ledger import Ledger, Record, Revision, StrPath, UsageError
from surgery.data.facts import Control
from surgery.editing.history import EditHistory
from surgery.editing.settings import Gate
from surgery.gguf.base_file import BaseFile, EncodedTensor
from surgery.gguf.gate import ExportGate
from surgery.gguf.matching import BaseMatch
from surgery.gguf.quantisation import list_precisions, quantise_values
from surgery.gguf.results import DEFAULT_GATE, Attempt, ExportRefused, ExportResult
from surgery.models.revision import LoadedRevision
from surgery.runtime.devices import Device


def export_gguf(
    folder: StrPath,
    gguf: StrPath,
    out: StrPath,
    *,
    rev: Revision = None,
    controls: Iterable[Control] = (),
    gate: Gate = DEFAULT_GATE,
    device: Device = None,
) -> ExportResult:
    """Write a revision as a copy of its base model's GGUF file, in which only the changed tensors differ.

    Args:
        folder: The tracked directory.
        gguf: A GGUF file that was made from a revision of `folder`, or any part of a split one.
        out: The file to create, outside `folder`.
        rev: The revision to export. By default the head.
        controls: Prompts whose answers must not change, besides those that the edits were given.
        gate: Its `min_installed`, `min_controls`, `max_drift`, `max_loops` and `min_stops` apply. By default every
            fact must hold.
        device: Where the gate runs, as for `open`.

    Returns:
        The changed tensors' types, the gate's verdict, and the record that notes the file's digest.

    Raises:
        BaseMismatch: `gguf` matches no revision.
        ExportRefused: The gate refused every precision.
        FormatError: `gguf` isn't a valid GGUF file.
        Unsupported: The change can't be expressed as new values for the file's tensors.
        UsageError: `out` exists, is inside `folder`, or has no parent directory.
    """
    repository = ledger.open(folder)
    path = ledger.require_outside(repository.folder, out)
    if os.path.lexists(out) or not path.parent.is_dir():
        raise UsageError(f"can't write {out}: out must be a new file in an existing directory")
    file, target, history = BaseFile(gguf), repository.record(rev), EditHistory(repository)
    facts = [entry.fact for entry in history.read_facts(target).facts]
    all_controls = list(dict.fromkeys([*history.read_controls(target), *controls]))
    with torch.no_grad():
        loaded = LoadedRevision(repository, target, device)
        match = BaseMatch(repository, file, target, loaded.model.config.get_text_config())
        if facts and file.get_string("tokenizer.chat_template") != loaded.tokenizer.chat_template:
            logging.getLogger("ledger").warning("%s has another chat template than the one that the gate uses.", gguf)
        evaluator, attempts = ExportGate(loaded, match, gate, facts, all_controls), []
        for replaced in _iter_candidates(match):
            attempts.append(
                Attempt({name: item.dtype for name, item in replaced.items()}, evaluator.evaluate(replaced))
            )
            if attempts[-1].verdict.passed:
                break
    result = ExportResult(target.number, match.base.number, len(evaluator.facts), tuple(attempts))
    if not result.verdict.passed:
        raise ExportRefused(result)
    return replace(result, path=path, record=_write_output(repository, match, replaced, result, path))


def _iter_candidates(match: BaseMatch) -> Iterator[dict[str, EncodedTensor]]:
    """The changed tensors, at each step of precision."""
    precisions = {
        name: list_precisions(location.dtype, mapping.target.tensors[0].dtype, location.shape[-1])
        for name, mapping in match.mappings.items()
        if mapping.has_changed and (location := match.file.tensors[name])
    }
    for step in range(max(map(len, precisions.values()), default=1)):
        dtypes = {name: options[min(step, len(options) - 1)] for name, options in precisions.items()}
        yield {name: EncodedTensor(d, quantise_values(match.read_converted(name), d)) for name, d in dtypes.items()}


def _write_output(
    repository: Ledger, match: BaseMatch, replaced: Mapping[str, EncodedTensor], result: ExportResult, path: Path
) -> Record:
    target = match.target
    metadata = {
        "weightledger.ledger": repository.record(0).digest,
        "weightledger.revision": str(target.number),
        "weightledger.record": target.digest,
    }
    details = {"format": "gguf", "revision": target.number, "base_revision": result.base_revision}
    details |= {"tensors": result.dtypes, "facts": result.fact_count, "gate": result.verdict.to_json()}
    records = []

    def iter_chunks() -> Iterator[bytes]:
        """The record is made before the file is renamed into place, so that no file lacks its record."""
        hasher, size = hashlib.sha256(), 0
        for chunk in match.file.iter_output(replaced, metadata):
            hasher.update(chunk)
            size += len(chunk)
            yield chunk
        details.update(sha256=hasher.hexdigest(), size=size)
        with repository.change(f"export revision {target.number} to GGUF", kind="export", details=details) as change:
            records.append(change)

    # The output holds the revision's weights, so it is as private as their files.
    mode = 0o666
    for file in {tensor.file for tensor in repository.tensors().values()}:
        mode &= (repository.folder / file).stat().st_mode
    ledger.write_file(path, iter_chunks(), mode | 0o600, overwrite=False)
    return records[0].record
