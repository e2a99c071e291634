"""The contract of `CheckpointFormat`, for each registered format that builds headers, and one that is defined here."""

import json

import numpy as np
import pytest

import ledger
from ledger.formats import registry
from ledger.formats.base import CheckpointFormat, Header, TensorLocation
from ledger.utils.content import Bytes
from tests.checksums import hash_files
from tests.ledger.helpers import flip_bit, get_finding_codes, increment_tensors, make_weights

SPECS = {"matrix": ("F32", (2, 3)), "scalar": ("I64", ()), "empty": ("F16", (0, 4)), "\u5c42": ("U8", (5,))}


class JsonLineFormat(CheckpointFormat):
    """The header is one line of JSON."""

    name, suffix = "JSON line", ".tensors"

    def build_header(self, specs, metadata):
        return json.dumps([metadata, dict(specs)]).encode() + b"\n"

    def parse_header(self, file, file_size):
        line, newline, _ = bytes(file.read_all()).partition(b"\n")
        (metadata, specs), locations, end = json.loads(line), {}, len(line + newline)
        for name, (dtype, shape) in specs.items():
            locations[name] = TensorLocation(dtype, tuple(shape), end, ledger.count_bits(dtype, shape) // 8)
            end += locations[name].size
        if end != file_size:
            raise ValueError(f"expected {end} bytes, got {file_size}")
        return Header(line + newline, locations, metadata)


@pytest.fixture(
    params=[*(item for item in registry.FORMATS if not item.has_fixed_layout), JsonLineFormat()],
    ids=lambda file_format: file_format.name,
)
def file_format(request, monkeypatch):
    monkeypatch.setattr(registry, "FORMATS", [*registry.FORMATS, request.param])
    return request.param


def build_file(file_format):
    header = file_format.build_header(SPECS, {"key": "value"})
    return header, header + bytes(sum(ledger.count_bits(*spec) for spec in SPECS.values()) // 8)


def test_header_round_trips_and_tensors_cover_the_file(file_format):
    raw, data = build_file(file_format)
    header = file_format.read_header(Bytes(data), len(data), "file")
    assert (header.raw, header.metadata) == (raw, {"key": "value"})
    assert {name: location[:2] for name, location in header.locations.items()} == SPECS
    ends = [len(raw), *(location.start + location.size for location in header.locations.values())]
    assert ends == [*(location.start for location in header.locations.values()), len(data)]
    assert file_format.read_header(Bytes(raw), len(data), "file") == header


def test_truncated_or_extended_file_is_refused_by_name(file_format):
    _, data = build_file(file_format)
    for damaged in (*(data[:size] for size in range(len(data))), data + b"x"):
        with pytest.raises(ledger.FormatError, match="some/path"):
            file_format.read_header(Bytes(damaged), len(damaged), "some/path")


def test_tensors_are_tracked_patched_and_rolled_back(file_format, tmp_path):
    path = f"weights{file_format.suffix}"
    with ledger.create(tmp_path / "model", "create") as change:
        for name, values in make_weights().items():
            change.put(name, values, file=path)
    repository = ledger.init(tmp_path / "copy", tmp_path / "model")
    original = hash_files(repository.folder)
    assert increment_tensors(repository, "a").tensors[0].drift["changed"] == 32 * 48
    with repository.change("add") as change:
        change.put("new", np.arange(3))
    assert repository.tensors()["new"].file == path and repository.verify(deep=True).ok
    repository.export(tmp_path / "patch", 0)
    ledger.apply(tmp_path / "model", tmp_path / "patch")
    assert hash_files(tmp_path / "model") == hash_files(repository.folder)
    repository.rollback(to=0)
    assert hash_files(repository.folder) == original
    flip_bit(repository.folder / path, offset=-1)
    assert get_finding_codes(repository.folder) == ["tensor_changed"]
