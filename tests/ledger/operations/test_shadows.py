import shutil
from contextlib import suppress

import ledger
from tests.checksums import hash_files
from tests.ledger.helpers import increment_tensors


def test_shadow_has_the_digests_of_the_change_and_applies_nothing(repository):
    before = hash_files(repository.folder, everything=True)
    with ledger.capture_states() as states, ledger.shadow(folder=repository.folder) as shadow:
        with suppress(Exception):
            increment_tensors(repository, "a")
        raise AssertionError("the block must end at its first change")
    assert hash_files(repository.folder, everything=True) == before and states == []
    assert shadow.state == increment_tensors(repository, "a").state


def test_nested_shadows_each_cancel_their_own_directory(repository, tmp_path):
    other = ledger.open(shutil.copytree(repository.folder, tmp_path / "other"))
    with ledger.shadow(repository.folder) as outer, ledger.shadow(other.folder) as inner:
        increment_tensors(repository, "a")
    assert outer.state and inner.state is None and repository.head.number == 0
    with ledger.capture_states() as states, ledger.shadow(repository.folder):
        record = increment_tensors(other, "a")
    assert states == [record.state]
