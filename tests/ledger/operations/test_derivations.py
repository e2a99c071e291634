"""The ledger's side of a derivation, with an evaluator that adds its inputs."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import ledger
from ledger.operations import deep_verification

OWN, OTHER = np.float32([1, 2, 3]), np.float32([10, 20, 30])


def add_inputs(node, read_leaf):
    return sum(np.frombuffer(read_leaf(leaf), np.float32) for leaf in node["inputs"]).tobytes()


def save_model(directory, values):
    directory.mkdir(exist_ok=True)
    save_file({"w": values}, directory / "model.safetensors")
    return directory


@pytest.fixture
def donor(tmp_path, monkeypatch):
    monkeypatch.setattr(deep_verification, "_load_evaluator", {"sum": add_inputs}.get)
    return save_model(tmp_path / "donor", OTHER)


def commit_sum(donor, values=OWN + OTHER, evaluator="sum", **overrides):
    repository = ledger.init(save_model(donor.parent / "model", OWN))
    own, other = (
        {"origin": origin, "file": tensor.file, "name": "w"} | tensor.to_json()
        for origin, tensor in (("model", repository.tensors()["w"]), ("donor", ledger.Donor(donor).source("w").tensor))
    )
    node = {"op": "add", "dtype": "F32", "shape": [3], "inputs": [own | {"revision": 0} | overrides, other]}
    with repository.change("add", details={"made_with": evaluator, "made": {"w": node}}) as change:
        change.write("w", values)
    return repository


def test_derivation_is_computed_again_with_its_parents(donor):
    repository = commit_sum(donor)
    assert repository.verify(donors=[donor]).require().deep["recomputed"] == 1
    deep = repository.verify(deep=True).require().deep
    assert (deep["recomputed"], [entry["needs"] for entry in deep["unchecked"]]) == (0, ["donor"])


@pytest.mark.parametrize(
    "options",
    [{"values": np.nextafter(OWN + OTHER, 0)}, {"revision": 1}, {"sha256": "0" * 64}, {"shape": None}],
    ids=["other bytes", "later revision", "tensor that the revision lacks", "malformed leaf"],
)
def test_false_derivation_is_a_finding(donor, options):
    findings = commit_sum(donor, **options).verify(donors=[donor]).findings
    assert [(finding.code, finding.record, finding.tensor) for finding in findings] == [("derivation", 1, "w")]


def test_parent_with_other_bytes_is_a_finding(donor):
    repository = commit_sum(donor)
    save_model(donor, OWN)
    assert [finding.code for finding in repository.verify(donors=[donor]).findings] == ["derivation"]


def test_unknown_evaluator_is_listed_as_unchecked(donor):
    deep = commit_sum(donor, evaluator="absent").verify(donors=[donor]).require().deep
    assert deep["recomputed"] == 0 and "absent" in deep["unchecked"][0]["needs"]


def test_blame_names_every_parent(donor):
    entry = commit_sum(donor).blame("w")[0]
    assert [parent.origin for parent in entry.parents] == [0, "donor"]
    assert "add(revision 0, donor)" in str(entry)
    assert [parent.get("origin") for parent in entry.to_json()["parents"]] == [None, "donor"]


def test_pruned_parent_is_listed_as_unchecked_and_not_as_a_donor(donor):
    repository = commit_sum(donor)
    repository.prune(0)
    report = repository.verify(donors=[donor]).require()
    assert [entry["needs"] for entry in report.deep["unchecked"]] == ["revision 0"] and "--donor" not in str(report)
