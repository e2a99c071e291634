import ml_dtypes
import numpy as np
import pytest

import ledger
from tests.ledger.helpers import are_identical, flip_bit, get_store_path, increment_tensors

VALUES = {"flags": np.array([True]), "moment": np.eye(3), "half": np.ones(5, ml_dtypes.bfloat16)}


def test_seal_opens_under_its_fingerprint_and_no_other():
    data = ledger.seal(VALUES, "first", {"tokens": 9})
    opened = ledger.unseal(data, "first")
    assert are_identical(opened.arrays, VALUES) and opened.meta == {"tokens": 9}
    with pytest.raises(ledger.SealError, match=r"first.*second"):
        ledger.unseal(data, "second")


def test_any_damage_to_a_seal_is_refused():
    data = ledger.seal(VALUES, "first")
    for damaged in (
        b"",
        data[:-32],
        *(data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :] for offset in range(len(data))),
    ):
        with pytest.raises(ledger.SealError):
            ledger.unseal(damaged, None)


def test_fingerprint_covers_the_named_tensors_and_no_others(repository):
    increment_tensors(repository, "b")
    old, new = repository.state(0), repository.state(1)
    assert old.fingerprint("ac") == new.fingerprint("ac") and old.fingerprint("ab") != new.fingerprint("ab")
    assert old.fingerprint() != new.fingerprint()


def test_cache_computes_once_and_again_after_damage_or_for_other_weights(repository):
    calls = []

    def get_call_number(fingerprint):
        return repository.cached("key", fingerprint, lambda: (VALUES, {"call": calls.append(1) or len(calls)})).meta[
            "call"
        ]

    assert (get_call_number("first"), get_call_number("first")) == (1, 1)
    flip_bit(next(get_store_path(repository.folder).glob("cache/*")), offset=-40)
    assert (get_call_number("first"), get_call_number("second"), get_call_number("first")) == (
        2,
        3,
        2,
    ) and repository.verify().ok
