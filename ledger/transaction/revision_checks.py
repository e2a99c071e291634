"""What the loader's rules require of a new revision, and what `verify` checks beyond the directory's own bytes."""

import logging
from pathlib import Path

from ledger.core.chain import Finding, get_rollback_target
from ledger.core.segments import Json
from ledger.core.state import State
from ledger.errors import FormatError, IntegrityError
from ledger.formats.adapters import BASE_DETAIL, get_base_name, measure_base
from ledger.formats.checkpoint import check_references
from ledger.formats.weight_copies import drop_stale_copies
from ledger.storage.database import Database
from ledger.storage.resolver import ContentResolver
from ledger.storage.working_tree import find_omitted_files, reconcile_state


def prepare_revision(resolver: ContentResolver, after: State, *, bind_base: bool) -> tuple[State, Json]:
    """The state to record for a step from `resolver.state` to `after`, and the details that the record gains.

    With `bind_base`, or if the base is another one than before, an adapter's base is hashed.
    """
    state, details = drop_stale_copies(resolver.state, after, resolver.get_loader_rules), dict[str, object]()
    if removed := sorted(after.files.keys() - state.files.keys()):
        details["removed_copies"] = removed
        logging.getLogger("ledger").warning(
            "This change removes %s, which would still hold the old weights. A rollback restores it.",
            ", ".join(removed),
        )
    rules = resolver.get_loader_rules(state)
    if rules.is_adapter_only:
        previous = resolver.get_loader_rules(resolver.state)
        same_base = previous.is_adapter_only and get_base_name(previous) == get_base_name(rules)
        if (bind_base or not same_base) and (binding := measure_base(rules)):
            details[BASE_DETAIL] = binding
    return state, details


def _find_binding(directory: Path, name: str, newest_in_force: int | None = None) -> Json | None:
    """The newest binding of the base `name` that no rollback undid, up to the revision `newest_in_force`."""
    for record in Database.for_directory(directory).iter_records(backwards=True):
        if newest_in_force is not None and record.number > newest_in_force:
            continue
        binding = record.details.get(BASE_DETAIL)
        if record.is_revert:
            newest_in_force = get_rollback_target(record)
        elif isinstance(binding, dict) and binding.get("name") == name:
            return binding
    return None


def require_bound_base(directory: Path, resolver: ContentResolver, state: State, revision: int) -> None:
    """Refuse if `state` is an adapter whose base is here, and isn't the one that was bound at `revision`."""
    rules = resolver.get_loader_rules(state)
    binding = _find_binding(directory, get_base_name(rules), revision) if rules.is_adapter_only else None
    if binding and measure_base(rules) not in (None, binding):
        raise IntegrityError(f"the adapter's base {binding['name']} changed since revision {revision}: put it back")


def is_recorded(resolver: ContentResolver, scanned: State) -> bool:
    """Whether `commit` has nothing to record: the files are the head's, and an adapter's base is the bound one."""
    if reconcile_state(resolver.directory, resolver.state, scanned).digest != resolver.state.digest:
        return False
    rules = resolver.get_loader_rules(resolver.state)
    binding = measure_base(rules) if rules.is_adapter_only else None
    return binding is None or binding == _find_binding(resolver.directory, get_base_name(rules))


def check_external_inputs(directory: Path, recorded: State) -> tuple[list[Finding], list[str]]:
    """The findings about an adapter's base, and a description of each thing that `verify` doesn't check."""
    findings, unchecked = [], []
    rules = ContentResolver(directory, recorded).get_loader_rules(recorded)
    try:
        if omitted := find_omitted_files(directory, recorded):
            more = f" and {len(omitted) - 5} more" if len(omitted) > 5 else ""
            unchecked.append(f"training state that `publish` left out ({', '.join(omitted[:5])}{more})")
        unchecked += [f"{name}, from which a loader also reads" for name in rules.list_external_models()]
        if rules.is_adapter_only:
            name = get_base_name(rules)
            if (binding := _find_binding(directory, name)) is None:
                unchecked.append(f"the adapter's base {name}, which no record binds: `ledger commit` where it is")
            elif (actual := measure_base(rules)) is None:
                unchecked.append(f"the adapter's base {name}, which isn't on this machine")
            elif actual != binding:
                message = f"the adapter's base {name} changed: put it back, or accept it with `ledger commit`"
                findings.append(Finding("base_changed", message))
        check_references(rules)
    except FormatError as error:  # A format 1 history can hold such a layout.
        unchecked.append(f"what a loader reads, because {error}")
    except IntegrityError:  # A config is damaged, which is a finding of its own.
        unchecked.append("what a loader reads, because a config's recorded bytes aren't here")
    return findings, unchecked
