"""The entries that transfer, merge or cut a history. They need no model in memory, and start from revision 1."""

import functools
import itertools
import json
import os
import shutil
from unittest import mock

import ledger
import surgery
from benchmarks.breadth.entries import Entry
from benchmarks.ledger_speed import commit_edit


def create_history_entries(repository, scratch, tensor_name, floors, undo_head):
    """`floors` has `hashing`, `copying`, `merging` and `tensor`. `undo_head` returns the directory to revision 1."""
    model, output, remote, bundle = repository.folder, scratch / "copy", scratch / "remote", scratch / "bundle"
    adapter, base, config = scratch / "adapter", scratch / "base", scratch / "merge.yml"
    homes = (scratch / f"home-{number}" for number in itertools.count())
    parents = [{"model": str(path), "parameters": {"weight": 0.5}} for path in (model, base)]
    config.write_text(json.dumps({"merge_method": "linear", "models": parents}))
    check_out_base = functools.cache(lambda: repository.checkout(base, 0))
    extract_adapter = functools.cache(lambda: surgery.extract_adapter(model, adapter, 0, 1))

    def remove_output():
        """Returns the fingerprint of what it held."""
        fingerprint = ledger.Donor(output).state.fingerprint()
        if (output / ledger.LEDGER_DIRECTORY).exists():
            ledger.verify(output).require()
        shutil.rmtree(output)
        ledger.forget_head(output)
        return fingerprint

    def remove_remote(path):
        ledger.clone(path, output)
        (shutil.rmtree if path.is_dir() else os.unlink)(path)
        return remove_output()

    def push():
        repository.push(remote, accept=True)  # The remote that was last seen at this path has been deleted.

    def create_edited_copy():
        copy = ledger.init(output, model)
        commit_edit(copy, tensor_name, 1)
        commit_edit(copy, tensor_name, 2)

    def create_revoked_copy():
        copy, keyring = ledger.init(output, model), ledger.Keyring()
        owner_key = copy.head.key
        with mock.patch.dict(os.environ, LEDGER_HOME=str(next(homes))):
            ledger.Keyring().trust(owner_key)
            commit_edit(leaked := ledger.open(output), tensor_name, 1)
            leaked_key = leaked.head.key
        keyring.trust(leaked_key)
        keyring.revoke(leaked_key)

    return [
        Entry("status", f"ledger status {model}", repository.status),
        Entry("lineage", f"ledger lineage {model}", repository.trace_lineage, floors.hashing),
        Entry(
            "diff --against",
            f"ledger diff {model} --against {base}",
            lambda: ledger.diff(model, base),
            ("hashing twice", lambda: 2 * floors.hashing[1]()),
            setup=check_out_base,
        ),
        Entry(
            "push",
            f"ledger push {model} {remote} --accept",
            push,
            floors.copying,
            teardown=lambda: remove_remote(remote),
        ),
        Entry(
            "bundle",
            f"ledger bundle {model} --out {bundle}",
            lambda: repository.bundle(bundle),
            floors.copying,
            teardown=lambda: remove_remote(bundle),
        ),
        Entry(
            "clone",
            f"ledger clone {remote} {output}",
            lambda: ledger.clone(remote, output),
            floors.copying,
            setup=push,
            teardown=remove_output,
        ),
        Entry(
            "pull",
            f"ledger pull {output} {remote}",
            lambda: ledger.open(output).pull(remote),
            floors.tensor,
            setup=lambda: (push(), ledger.clone(remote, output, rev=0)),
            teardown=remove_output,
        ),
        Entry(
            "prune",
            f"ledger prune {output} --rev 1",
            lambda: ledger.open(output).prune(1),
            setup=create_edited_copy,
            teardown=remove_output,
        ),
        Entry(
            "endorse",
            f"ledger endorse {output} --rev 0",
            lambda: ledger.open(output).endorse(0),
            floors.tensor,
            setup=create_revoked_copy,
            teardown=remove_output,
        ),
        Entry(
            "merge --config",
            f"surgery merge {output} --config {config}",
            lambda: surgery.merge(output, config),
            floors.merging,
            setup=check_out_base,
            teardown=remove_output,
        ),
        Entry(
            "extract",
            f"surgery extract {model} --from 0 --to 1 --out {output}",
            lambda: surgery.extract_adapter(model, output, 0, 1),
            teardown=remove_output,
        ),
        Entry(
            "merge --adapter",
            f"surgery merge {model} --adapter {adapter}",
            lambda: surgery.merge_adapter(model, adapter),
            floors.tensor,
            setup=extract_adapter,
            teardown=undo_head,
        ),
    ]
