"""Declares trials and records their attempts. `ledger.core.trials` has the rules."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

from ledger.api.repository import Ledger
from ledger.core.records import Record
from ledger.core.segments import Json
from ledger.core.trials import (
    ABORT,
    DECLARATION,
    START,
    VERDICT,
    Attempt,
    Declaration,
    DeclaredTrial,
    Estimate,
    Mismatch,
    iter_json_differences,
    parse_trials,
)
from ledger.errors import Refused
from ledger.operations import revisions


def read_trials(repository: Ledger) -> dict[str, DeclaredTrial]:
    """Return every trial in `repository` by name. Raises IntegrityError if a record breaks the rules of trials."""
    return parse_trials(repository.log())


def declare_trial(repository: Ledger, declaration: Declaration, inputs: Json) -> DeclaredTrial:
    """Sign a declaration, unless the ledger has it already.

    Args:
        repository: The ledger.
        declaration: The arms, metrics and criteria.
        inputs: Digests of data and code. They stay private, as a short text can be guessed from its digest.

    Returns:
        The trial, with any earlier attempts.

    Raises:
        Refused: Another declaration has that name.
    """
    fields = json.loads(json.dumps(declaration.to_json()))
    if declaration.name not in read_trials(repository):
        with repository.change(f"declare trial {declaration.name}", kind=DECLARATION, details=fields) as change:
            change.attach("inputs", json.dumps(inputs).encode())
    trial = read_trials(repository)[declaration.name]
    signed = trial.record.details | {"inputs": json.loads(repository.attachment(trial.record, "inputs"))}
    for json_path, declared_value, given_value in iter_json_differences(signed, fields | {"inputs": inputs}):
        advice = f"roll back to revision {trial.record.number}, or " if json_path == "conditions.base" else ""
        raise Refused(
            f"trial {declaration.name} was declared in record {trial.record.number}, "
            f"where {json_path} is {declared_value}, not {given_value}. "
            f"A declaration can't change: {advice}declare another trial, under another name"
        )
    return trial


def start_attempt(repository: Ledger, trial: DeclaredTrial) -> Attempt:
    """Record the start of an attempt at `trial`, and return the attempt.

    The record lists other trials of the same weights, as a new seed or arm could otherwise hide a failure. Raises
    StaleHead if the files changed after the declaration.
    """
    name, weights = trial.declaration.name, repository.state(trial.record).fingerprint()
    earlier = [
        key
        for key, other in read_trials(repository).items()
        if key != name and any(item.start.details.get("weights") == weights for item in other.attempts)
    ]
    details = {"declaration": trial.record.digest, "weights": weights, "earlier": earlier}
    message = f"start attempt {len(trial.attempts) + 1} at trial {name}"
    with repository.change(message, kind=START, details=details, base=trial.record) as change:
        pass
    return next(item for item in read_trials(repository)[name].attempts if item.start.digest == change.record.digest)


def conclude_attempt(
    repository: Ledger, attempt: Attempt, estimates: Mapping[str, Estimate], arms: Json, values: bytes
) -> Attempt:
    """Record the verdict that the declared criteria give.

    Args:
        repository: The ledger.
        attempt: The running attempt.
        estimates: Each comparison's estimate, by its metric label.
        arms: Public details of each arm.
        values: The raw measurements, which are attached privately.

    Returns:
        The attempt with its verdict.
    """
    passed = all(holds for _, _, holds in attempt.declaration.evaluate_criteria(estimates))
    details = {"passed": passed, "figures": {name: asdict(item) for name, item in estimates.items()}, "arms": arms}
    return _end_attempt(repository, attempt, VERDICT, "passed" if passed else "failed", details, {"values": values})


def abort_attempt(repository: Ledger, attempt: Attempt, error: BaseException) -> None:
    """Record that `error` aborted `attempt`. Its text may quote user data, so only its type is public."""
    if any(
        item.start == attempt.start and item.end for item in read_trials(repository)[attempt.declaration.name].attempts
    ):
        return  # It was interrupted just after its verdict was committed, and a second end would break the rules.
    cause = error.condition if isinstance(error, Mismatch) else type(error).__name__
    summary = " ".join(str(error).split())[:500] or cause
    _end_attempt(repository, attempt, ABORT, "aborted", {"cause": cause}, {"summary": summary.encode(errors="replace")})


def _end_attempt(
    repository: Ledger, attempt: Attempt, kind: str, outcome: str, details: Json, attachments: Mapping[str, bytes]
) -> Attempt:
    message = f"trial {attempt.declaration.name} {outcome} at attempt {attempt.number}"
    with repository.change(message, kind=kind, details=details | {"attempt": attempt.start.digest}) as change:
        for name, data in attachments.items():
            change.attach(name, data)
    return replace(attempt, end=change.record)


def roll_back_own_changes(
    repository: Ledger, to: Record, message: str, since: Record, own_states: Sequence[str]
) -> Record | None:
    """Roll back, unless that would undo another writer's change. The check and the rollback hold one lock.

    Args:
        repository: The ledger.
        to: The revision to go to.
        message: The record's public message.
        since: The record after which changes are checked.
        own_states: The digests from `capture_states`.

    Returns:
        The new record, or None if the directory is at `to` already.

    Raises:
        StaleHead: A change after `since` isn't among `own_states`.
    """
    with repository._sessions.open_write() as session:
        revisions.require_own_changes(session, since, own_states)
        return revisions.roll_back(session, to, message)
