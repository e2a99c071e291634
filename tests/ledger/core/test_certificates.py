"""The provenance gate, and what `blame` and `verify --deep` make of certificates."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import ledger
from ledger import Assembly, Part
from ledger.core import certificates
from ledger.core.changes import Changed
from ledger.core.segments import compute_sha256
from ledger.utils.content import Bytes
from tests.ledger.helpers import get_finding_codes


def save_model(directory, seed):
    directory.mkdir(exist_ok=True)
    rng = np.random.default_rng(seed)
    tensors = {name: rng.normal(size=(4, 6)).astype("f4") for name in ("expert", "router", "spare")}
    save_file(tensors, directory / "model.safetensors")
    return directory


def read_values(source):
    return np.frombuffer(source.content.read_all(), "f4").reshape(source.tensor.shape)


@pytest.fixture
def repository(tmp_path):
    return ledger.init(save_model(tmp_path / "host", 0))


@pytest.fixture
def donor(tmp_path):
    return ledger.Donor(save_model(tmp_path / "donor", 1))


def assert_refused(repository, message, stage):
    with pytest.raises(ledger.ProvenanceError, match=message), repository.change("claim") as change:
        stage(change)
    assert repository.head.number == 0 and repository.verify(deep=True).ok


def test_copied_expert_and_zeroed_router_get_their_own_provenance(repository, donor):
    expert, router = donor.source("expert"), donor.source("router")

    def certify_both(change):
        change.put("expert", read_values(expert), certificate=Assembly([Part(expert)]))
        change.put("router", np.zeros((4, 6), "f4"), certificate=Assembly([Part(router)]))

    assert_refused(repository, "router .* drifts", certify_both)
    with repository.change("upcycle", details={"method": "function-preserving"}) as change:
        change.copy("expert", expert)
        change.write("router", np.zeros((4, 6), "f4"))
    changes = {entry.name: entry for entry in change.record.tensors}
    assert changes["expert"].certificate and changes["expert"].drift is None
    assert changes["router"].certificate is None and changes["router"].drift["relative"] == 1
    assert repository.verify(deep=True, donors=[donor.folder]).ok


@pytest.mark.parametrize("provenance", [{}, {"certificate": {"axis": None}, "drift": {"type": "bytes"}}])
def test_neither_and_both_are_refused(repository, provenance):
    fields = repository.head.tensors[0].to_json()
    with pytest.raises(ledger.IntegrityError):
        Changed.from_json(fields | {"provenance": provenance})


def test_certificate_with_a_drift_of_one_bit_is_refused(repository, donor):
    source = donor.source("expert")
    moved = read_values(source)[::-1].copy()
    moved.view("u4")[2, 3] ^= 1
    assert_refused(
        repository, "drifts", lambda c: c.put("expert", moved, certificate=Assembly([Part(source, [3, 2, 1, 0])], 0))
    )


def test_later_write_removes_the_certificate(repository, donor):
    with repository.change("copy, then scale") as change:
        change.copy("expert", donor.source("expert"))
        change.write("expert", 2 * change.read("expert"))
    assert change.record.tensors[0].certificate is None and repository.verify().ok


@pytest.mark.parametrize(
    ("take", "put"), [([0, 0, 1, 2], None), (None, [0, 1, 1, 2]), (None, [0, 1, 2, 4]), ([-1], None), ([0, 1], [0])]
)
def test_map_that_is_not_one_to_one_is_refused(repository, donor, take, put):
    assert_refused(
        repository, "the map", lambda change: change.assemble("expert", [Part(donor.source("expert"), take, put)], 0)
    )


def test_two_parts_cannot_share_a_slice(repository, donor):
    parts = [Part(donor.source("expert"), [0, 1]), Part(donor.source("expert"), [1, 2])]
    assert_refused(repository, "twice", lambda change: change.assemble("expert", parts, 0))


@pytest.mark.parametrize("convert", [lambda x: x.astype("f8"), lambda x: x.view("i4")])
def test_cast_is_not_a_copy(repository, donor, convert):
    source = donor.source("expert")
    claim = Assembly([Part(source)])
    assert_refused(
        repository, "a cast isn't a copy", lambda c: c.put("expert", convert(read_values(source)), certificate=claim)
    )


def test_donor_cannot_pass_as_an_own_revision(repository, donor):
    source = donor.source("expert")
    assert_refused(
        repository,
        "revision 0 doesn't hold",
        lambda c: c.copy("expert", ledger.Source(source.tensor, source.content, 0)),
    )


@settings(max_examples=60)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.sampled_from(["U8", "U16", "U32"]), st.data())
def test_assembly_equals_numpy_at_any_offset(shape, dtype, data):
    axis = data.draw(st.integers(0, len(shape) - 1))
    arrays = [np.arange(n, n + np.prod(shape)).astype(f"u{int(dtype[1:]) // 8}").reshape(shape) for n in (0, 125)]
    takes = [data.draw(st.lists(st.integers(0, shape[axis] - 1), unique=True, min_size=n)) for n in (1, 0)]
    indices = data.draw(st.permutations(range(sum(map(len, takes)))))
    parts = []
    for array, take, put in zip(arrays, takes, (indices[: len(takes[0])], indices[len(takes[0]) :]), strict=True):
        tensor = ledger.Tensor("f", "t", dtype, tuple(shape), compute_sha256(array.tobytes()))
        parts.append(Part(ledger.Source(tensor, Bytes(array.tobytes()), "donor"), take, put))
    joined = np.concatenate([array.take(take, axis) for array, take in zip(arrays, takes, strict=True)], axis)
    expected = joined.take(np.argsort(indices), axis).tobytes()
    offset = data.draw(st.integers(0, len(expected) - 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(certificates, "BLOCK_SIZE", 8)
        patch.setattr(certificates, "_WINDOW_SIZE", 13)
        assert Assembly(parts, axis).read_all() == expected
        assert bytes(Assembly(parts, axis).read(offset, 1)) == expected[offset : offset + 1]


def transplant_twice(repository, donor):
    with repository.change("rows of a donor") as change:
        change.assemble("expert", [Part(donor.source("expert"), [3, 1]), Part(repository.source("expert"), [0, 2])], 0)
    with repository.change("moved again") as change:
        change.copy("spare", repository.source("expert"))


def test_blame_follows_transplants_to_the_donor(repository, donor):
    transplant_twice(repository, donor)
    entries = repository.blame("spare")
    assert [(entry.record.number, entry.change.name) for entry in entries[:2]] == [(2, "spare"), (1, "expert")]
    assert certificates.list_certificate_sources(entries[1].change.certificate)[0] == (
        donor.source("expert").tensor,
        "donor",
    )
    assert repository.verify().ok


def test_deep_says_what_it_could_not_check(repository, donor, tmp_path):
    transplant_twice(repository, donor)
    missing = [{"record": 1, "file": "model.safetensors", "tensor": "expert", "needs": "donor"}]
    for donors, checked, unchecked in (
        ([], 1, missing),
        ([save_model(tmp_path / "x", 2)], 1, missing),
        ([donor.folder], 2, []),
    ):
        report = repository.verify(deep=True, donors=donors)
        assert report.ok and (report.deep["certificates"], report.deep["unchecked"]) == (checked, unchecked)


def test_deep_fails_if_the_named_donor_holds_other_bytes(repository, donor):
    transplant_twice(repository, donor)
    report = repository.verify(deep=True, donors=[save_model(donor.folder, 2)])
    assert [(finding.code, finding.tensor) for finding in report.findings] == [("certificate", "expert")]


def test_deep_catches_a_signed_certificate_with_a_false_map(repository, donor, monkeypatch):
    other_certificate = Assembly([Part(donor.source("expert"), [0, 1, 3, 2])], 0).to_json()
    with monkeypatch.context() as patch, repository.change("false certificate") as change:
        patch.setattr(Assembly, "to_json", lambda self: other_certificate)
        change.assemble("expert", [Part(donor.source("expert"), [1, 0, 2, 3])], 0)
    assert repository.verify().ok
    assert get_finding_codes(repository.folder, deep=True, donors=[donor.folder]) == ["certificate"]


def test_deep_catches_bytes_credited_to_another_tensor(repository, donor):
    actual = donor.source("router")
    claimed = ledger.Tensor(actual.tensor.file, "expert", *actual.tensor.value)
    with repository.change("false certificate") as change:
        change.copy("expert", ledger.Source(claimed, actual.content, actual.origin))
    assert get_finding_codes(repository.folder, deep=True, donors=[donor.folder]) == ["certificate"]


def test_deep_catches_bytes_credited_to_another_donor(repository, donor, tmp_path):
    actual = ledger.Donor(save_model(tmp_path / "other", 2)).source("expert")
    with repository.change("false certificate") as change:
        change.copy("expert", ledger.Source(actual.tensor, actual.content, donor.origin))
    assert get_finding_codes(repository.folder, deep=True, donors=[tmp_path / "other", donor.folder]) == ["certificate"]


def test_deep_takes_either_of_two_donors_with_one_name(repository, donor, tmp_path):
    transplant_twice(repository, donor)
    (tmp_path / "run").mkdir()
    report = repository.verify(deep=True, donors=[save_model(tmp_path / "run" / "donor", 2), donor.folder])
    assert report.ok and report.deep["certificates"] == 2


def test_deep_catches_a_source_in_a_future_revision(repository, monkeypatch):
    actual = repository.source("router")
    with monkeypatch.context() as patch, repository.change("false certificate") as change:
        patch.setattr(Assembly, "to_json", lambda self: certificates.build_copy_certificate(actual.tensor, 7))
        patch.setattr("ledger.transaction.plan_builder.list_certificate_sources", lambda certificate: [])
        change.copy("expert", actual)
    assert get_finding_codes(repository.folder, deep=True) == ["certificate"]


def test_tracked_donor_is_named_by_its_record_and_checked_after_it_changes(repository, donor, tmp_path):
    donor_repository = ledger.init(donor.folder)
    with donor_repository.change("zero") as change:
        change.write("expert", np.zeros((4, 6), "f4"))
    with repository.change("take") as change:
        change.assemble("expert", [Part(ledger.Donor(donor_repository.folder, 0).source("expert"), [3, 2, 1, 0])], 0)
    assert (
        certificates.list_certificate_sources(change.record.tensors[0].certificate)[0][1]
        == f"donor@{donor_repository.record(0).digest}"
    )
    assert repository.verify(deep=True, donors=[donor_repository.folder]).deep["certificates"] == 1
    report = repository.verify(deep=True, donors=[donor_repository.publish(tmp_path / "public" / "donor")])
    assert report.ok and len(report.deep["unchecked"]) == 1


def test_tracked_donor_with_an_unrecorded_change_is_refused(donor):
    ledger.init(donor.folder)
    save_model(donor.folder, 2)
    with pytest.raises(ledger.IntegrityError, match="tensor expert"):
        ledger.Donor(donor.folder).source("expert")
