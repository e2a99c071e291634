"""Random histories, against a plain dictionary."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import ledger
from tests.checksums import hash_files
from tests.ledger.helpers import are_identical, load_checkpoint, make_low_rank, make_weights, save_checkpoint

names, numbers = st.sampled_from("abcde"), st.integers(0, 99)


class HistoryMachine(RuleBasedStateMachine):
    @initialize(thin=st.booleans())
    def start(self, thin):
        self.root, self.thin = Path(tempfile.mkdtemp()), thin
        self.repository = ledger.init(save_checkpoint(self.root / "model", make_weights(names="abcd")), thin=thin)
        self.revisions = [(make_weights(names="abcd"), hash_files(self.repository.folder), [0])]

    @property
    def tensors(self):
        return self.revisions[-1][0]

    def add_revision(self, tensors):
        _, old, in_force = self.revisions[-1]
        new = hash_files(self.repository.folder)
        self.revisions.append((tensors, new, in_force + [len(self.revisions)] * (new != old)))

    @rule(name=names, seed=st.integers(0, 2), rows=st.sampled_from([32, 32, 5, 0]))
    def put(self, name, seed, rows):
        values = make_weights(seed)["a"][:rows]
        with self.repository.change("put") as change:
            change.put(name, values)
        self.add_revision(self.tensors | {name: values})

    @rule(name=names, seed=numbers)
    def update(self, name, seed):
        if len(old := self.tensors.get(name, [])):
            with self.repository.change("update") as change:
                change.update(name, update := make_low_rank(old.shape, seed))
            self.add_revision(self.tensors | {name: update.apply(old)})

    @rule(name=names)
    def remove(self, name):
        if name in self.tensors and len(self.tensors) > 1:
            with self.repository.change("remove") as change:
                change.remove(name)
            self.add_revision({key: values for key, values in self.tensors.items() if key != name})

    @rule(name=names, shards=st.integers(1, 3), in_place=st.booleans())
    def commit(self, name, shards, in_place):
        tensors = self.tensors | {name: np.float32(self.tensors.get(name, make_weights()["e"])) * 2}
        if self.repository.commit(
            "other tool",
            save_checkpoint(self.root / ("model" if in_place and not self.thin else "other"), tensors, shards),
        ):
            self.add_revision(tensors)

    @rule()
    def undo(self):
        in_force = self.revisions[-1][2]
        if len(in_force) == 1:
            with pytest.raises(ledger.Refused):
                self.repository.rollback()
        else:
            self.repository.rollback()
            self.revisions.append(self.revisions[in_force[-2]])

    @rule(choice=numbers)
    def rollback(self, choice):
        if self.repository.rollback(to=(number := choice % len(self.revisions))):
            self.revisions.append(self.revisions[number])
        assert hash_files(self.repository.folder) == self.revisions[number][1]

    @rule(choice=numbers)
    def checkout(self, choice):
        self.repository.gc()
        out = self.repository.checkout(self.root / "out", number := choice % len(self.revisions))
        assert hash_files(out) == self.revisions[number][1]
        shutil.rmtree(out)

    @invariant()
    def check_directory(self):
        assert (
            are_identical(load_checkpoint(self.repository.folder), self.tensors)
            and hash_files(self.repository.folder) == self.revisions[-1][1]
        )
        assert self.repository.head.number == len(self.revisions) - 1

    def teardown(self):
        if hasattr(self, "book"):
            assert self.repository.verify(deep=True).findings == []
            shutil.rmtree(self.root)


TestHistory = HistoryMachine.TestCase
TestHistory.settings = settings(max_examples=15, stateful_step_count=20)
