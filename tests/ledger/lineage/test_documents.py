"""The CycloneDX BOM and the in-toto statement, as other libraries read them."""

import base64
import hashlib
import json

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from google.protobuf import json_format
from in_toto_attestation.v1 import statement_pb2
from in_toto_attestation.v1.statement import Statement
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import SSlibKey

import ledger
from ledger.report.lineage import bom as bom_module
from tests.gguf_files import save_gguf
from tests.ledger.helpers import WEIGHTS_FILE, make_weights, run_command
from tests.ledger.lineage.helpers import COMMIT


def compute_file_digests(directory):
    return {name: hashlib.sha256((directory / name).read_bytes()).hexdigest() for name in ("config.json", WEIGHTS_FILE)}


def read_subjects(path):
    statement = json.loads(base64.b64decode(json.loads(path.read_text())["payload"]))
    return {subject["name"]: subject["digest"]["sha256"] for subject in statement["subject"]}


def test_bom_has_the_pedigree_and_the_graph(derived, tmp_path):
    assert run_command("lineage", derived.folder, "--cyclonedx", tmp_path / "bom.json").code == 0
    text = (tmp_path / "bom.json").read_text()
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    bom = json.loads(text)
    model = bom["metadata"]["component"]
    assert model["modelCard"]["modelParameters"] == {"architectureFamily": "test"}
    assert {file["name"]: file["hashes"][0]["content"] for file in model["components"]} == compute_file_digests(
        derived.folder
    )
    base, other, adapter, previous = model["pedigree"]["ancestors"]
    assert base["purl"] == f"pkg:huggingface/org/base@{COMMIT}" and other["name"] == "other" and "purl" not in other
    assert adapter["hashes"][0]["content"] == derived.head.details["adapter"]["weights"]
    assert previous["version"] == derived.record(6).digest
    assert [c["uid"] for c in model["pedigree"]["commits"]] == [derived.record(n).digest for n in (0, 1, 2, 3, 6, 7)]
    assert [component["bom-ref"] for component in (*bom["components"], model)] == [
        *(f"origin-{index}" for index in range(3)),
        *(f"revision-{number}" for number in (0, 3, 6, 7)),
    ]
    assert {edge["ref"]: edge["dependsOn"] for edge in bom["dependencies"]} == {
        "revision-0": ["origin-0"],
        "revision-3": ["revision-0"],
        "revision-6": ["revision-3", "origin-1"],
        "revision-7": ["revision-6", "origin-2"],
    }


def test_statement_verifies_with_the_in_toto_libraries(edited, tmp_path):
    edited.trace_lineage(cyclonedx=tmp_path / "bom.json", in_toto=tmp_path / "statement.json")
    envelope = Envelope.from_dict(json.loads((tmp_path / "statement.json").read_text()))
    key = SSlibKey.from_crypto(load_pem_public_key(ledger.Keyring().export().encode()), *envelope.signatures)
    assert envelope.verify([key], 1) and envelope.payload_type == "application/vnd.in-toto+json"
    statement = Statement.copy_from_pb(json_format.Parse(envelope.payload, statement_pb2.Statement()))
    statement.validate()
    assert statement.pb.predicate_type == "https://cyclonedx.org/bom"
    assert json.loads(envelope.payload)["predicate"] == json.loads((tmp_path / "bom.json").read_text())
    assert read_subjects(tmp_path / "statement.json") == compute_file_digests(edited.folder)
    envelope.payload = envelope.payload.replace(b"bump a", b"bump z")
    with pytest.raises(VerificationError):
        envelope.verify([key], 1)


def test_statement_of_an_earlier_revision_needs_its_bytes(edited, tmp_path):
    edited.trace_lineage(1, in_toto=tmp_path / "statement.json")
    edited.checkout(tmp_path / "checkout", 1)
    assert read_subjects(tmp_path / "statement.json") == compute_file_digests(tmp_path / "checkout")
    published = ledger.open(edited.publish(tmp_path / "public"))
    assert len(published.trace_lineage(1).steps) == 2
    (tmp_path / "output").mkdir()
    with pytest.raises(ledger.MissingBytes):
        published.trace_lineage(1, in_toto=tmp_path / "output" / "statement.json")
    assert not list((tmp_path / "output").iterdir())


def test_bom_that_breaks_the_schema_is_not_written(repository, tmp_path):
    details = {"adapter": {"origin": "lora", "config": "", "weights": "no digest"}}
    with repository.change("message", kind="merge", details=details) as change:
        change.write("a", change.read("a") + 1)
    with pytest.raises(ledger.FormatError, match="hashes"):
        repository.trace_lineage(cyclonedx=tmp_path / "bom.json")
    assert not (tmp_path / "bom.json").exists()


def test_unusable_outputs_are_refused_before_any_is_written(repository, tmp_path, monkeypatch):
    path = tmp_path / "bom.json"
    for other in (path, repository.folder / "statement.json", tmp_path / "absent" / "statement.json"):
        assert run_command("lineage", repository.folder, "--cyclonedx", path, "--in-toto", other).code == 2
    monkeypatch.setattr(bom_module, "find_spec", lambda name: None)
    result = run_command("lineage", repository.folder, "--cyclonedx", path)
    assert result.code == 2 and "weightledger[cyclonedx]" in result.err and not path.exists()


def test_subject_of_a_gguf_file_covers_its_padding(tmp_path):
    path = tmp_path / "model" / "model.gguf"
    save_gguf(make_weights(names="ba", shape=(3, 5)), path)
    ledger.init(path.parent).trace_lineage(in_toto=tmp_path / "statement.json")
    assert read_subjects(tmp_path / "statement.json") == {path.name: hashlib.sha256(path.read_bytes()).hexdigest()}
