"""Finds the ancestors of a revision, and joins runs of them into steps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from ledger.core.chain import get_rollback_target
from ledger.core.records import Record
from ledger.core.segments import Location
from ledger.errors import FormatError, MissingBytes
from ledger.formats.adapters import BASE_DETAIL, get_base_name
from ledger.report.lineage.graph import Lineage, Step
from ledger.report.lineage.inputs import Input, classify_record, get_training_run, list_inputs, parse_origin
from ledger.storage.history import Revision
from ledger.transaction.session import Session

MAX_STEP_COUNT = 30
_RECENT_STEP_COUNT = 10

_JoinRule = Callable[[Step, Step], bool]


def trace_lineage(session: Session, revision: Revision = None, *, condense: bool = True) -> Lineage:
    """The lineage of `revision` in a history that was verified. Without `condense`, each record is a step."""
    target = session.history.get_record(revision)
    state = session.history.get_state(target.number)  # This refuses a revision that depends on a revoked key.
    branches = _find_branches([*session.history.iter_records()][::-1], target.number)
    if not any(BASE_DETAIL in step.records[0].details for step in branches[0]):
        # No record binds a base that wasn't on the machine, and the adapter's config still names it.
        with suppress(FormatError, MissingBytes):
            if (rules := session.resolver.get_loader_rules(state)).is_adapter_only:
                branches[0][0].inputs.append(Input("base", parse_origin(get_base_name(rules))))
    return Lineage(session.directory.name, target, _condense(branches) if condense else branches, condense)


def _iter_in_force(records: Sequence[Record], number: int) -> Iterator[Record]:
    """The records in force at revision `number` that changed a file or bound a base, newest first."""
    reverts: list[tuple[int, set[Location]]] = []
    while number > 0:
        record, number = records[number], number - 1
        if record.is_revert:
            number = get_rollback_target(record)
        elif record.kind == "revert" and record.rebased_from and isinstance(record.details.get("to"), int):
            # A rollback that a pull rebased. It undid only the records that overlap it: the remote's stay in force.
            reverts.append((record.details["to"], _list_locations(record)))
        elif (record.has_changes or BASE_DETAIL in record.details) and not any(
            record.number > target and locations & _list_locations(record) for target, locations in reverts
        ):
            yield record
    yield records[0]


def _list_locations(record: Record) -> set[Location]:
    return {change.location for change in record.changes}


def _find_branches(records: Sequence[Record], number: int) -> list[list[Step]]:
    """A step for each ancestor of revision `number`, in the form of `Lineage.branches`."""
    numbers = {str(record.rebased_from.get("digest")): record.number for record in records if record.rebased_from}
    numbers |= {record.digest: record.number for record in records}

    def resolve_input(item: Input) -> Input:
        if isinstance(item.source, int):
            return replace(item, source=next(_iter_in_force(records, item.source)).number)
        return item

    branches, visited, pending = [], set(), [number]
    while pending:
        branch, ancestors = list[Step](), _iter_in_force(records, pending.pop())
        record = next(ancestors, None)
        while record and record.number not in visited:
            visited.add(record.number)
            inputs = list(dict.fromkeys(map(resolve_input, list_inputs(record, numbers))))
            revisions = [item.source for item in inputs if isinstance(item.source, int)]
            # A merge replaces all the weights, so the revision before it is an ancestor only if it is a parent.
            if classify_record(record) == "merge" and "parents" in record.details and not record.rebased_from:
                ancestors = _iter_in_force(records, max(revisions)) if revisions else iter(())
            earlier = next(ancestors, None)
            previous = earlier.number if earlier else None
            branch.append(Step([record], previous, [item for item in inputs if item.source != previous]))
            pending += revisions
            record = earlier
        if branch:
            _drop_repeated_bases(branch[::-1])
            branches.append(branch[::-1])
    return branches


def _drop_repeated_bases(branch: Sequence[Step]) -> None:
    """Each checkpoint of an adapter binds its base again."""
    binding = None
    for step in branch:
        if binding is not None and step.records[0].details.get(BASE_DETAIL) == binding:
            step.inputs = [item for item in step.inputs if item.role != "base"]
        binding = step.records[0].details.get(BASE_DETAIL, binding)


def _is_same_run(earlier: Step, later: Step) -> bool:
    run = get_training_run(later.records[0])
    return run is not None and run == get_training_run(earlier.records[-1]) and not later.inputs


def _is_same_kind(earlier: Step, later: Step) -> bool:
    return not later.inputs and classify_record(earlier.records[-1]) == classify_record(later.records[0])


def _has_no_inputs(earlier: Step, later: Step) -> bool:
    return earlier.previous is not None and not earlier.inputs and not later.inputs


def _condense(branches: list[list[Step]]) -> list[list[Step]]:
    """Join each training run. Then, while there are too many steps, join others by ever wider rules."""
    branches = _join_steps(branches, _is_same_run)
    for rule in (_is_same_kind, _has_no_inputs):
        if sum(map(len, branches)) > MAX_STEP_COUNT:
            branches = _join_steps(branches, rule)
    if len(branches[0]) > MAX_STEP_COUNT:
        older = {step.revision for step in branches[0][1:-_RECENT_STEP_COUNT]}
        for step in branches[0]:  # The branch itself shows that these revisions are ancestors.
            step.inputs = [item for item in step.inputs if item.source not in older]
        branches = _join_steps(branches, lambda earlier, later: {earlier.revision, later.revision} <= older)
    return branches


def _join_steps(branches: list[list[Step]], can_join: _JoinRule) -> list[list[Step]]:
    """A step that an input or another branch refers to stays the end of its run, so every edge keeps its source."""
    referenced = {item.source for branch in branches for step in branch for item in step.inputs}
    forks = {branch[0].previous for branch in branches}
    joined = []
    for first, *others in branches:
        steps = [first]
        for step in others:
            last = steps[-1]
            if last.revision not in referenced and last.revision not in forks and can_join(last, step):
                last.records += step.records
                last.inputs += step.inputs
            else:
                steps.append(step)
        for step in steps:
            step.inputs = list(dict.fromkeys(step.inputs))
        joined.append(steps)
    return joined
