"""GGUF files, tracked by tensor. The `gguf` package is the reference for their layout and their values."""

import random
import shutil
import struct
import subprocess
import sys
import tarfile
from contextlib import suppress
from pathlib import Path

import gguf
import numpy as np
import pytest

import ledger
from ledger.core.numerics.dequantisation import DEQUANTISABLE_DTYPES, dequantise_tensor
from ledger.formats import gguf as gguf_format
from ledger.formats.registry import read_header
from ledger.utils.content import Bytes
from tests.checksums import hash_files
from tests.gguf_files import read_tensors, read_values, save_gguf
from tests.ledger import second_verifier
from tests.ledger.helpers import flip_bit, get_finding_codes, increment_tensors, make_weights, run_command

DTYPES = {"a": "Q8_0", "b": "Q4_0", "c": "BF16"}


def save_model(directory, dtypes=DTYPES, seed=0, **options):
    """Tensors a, b and norm are followed by padding. `seed` changes a alone."""
    tensors = make_weights(names="abcd", shape=(3, 64)) | make_weights(seed, "a", (3, 64))
    return save_gguf(tensors | {"norm": np.ones(3, np.float32)}, directory / "model.gguf", dtypes, **options)


def parse(data):
    return read_header(Bytes(data), len(data), "some/path.gguf")


def encode_string(text):
    return struct.pack("<Q", len(text)) + text


def build_file(fields=(), tensors=(), data=b"", counts=None, version=3):
    """`tensors` are (name, dimensions, type number, offset)."""
    header = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(tensors), len(fields))))
    header += b"".join(encode_string(key) + value for key, value in fields)
    for name, shape, *rest in tensors:
        header += encode_string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, *rest)
    return header + bytes(-len(header) % 32) + data


@pytest.fixture
def path(tmp_path):
    return save_model(tmp_path / "model")


def test_types_are_those_of_the_gguf_package():
    for number, dtype in gguf_format.TENSOR_TYPES.items():
        length, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(number)]
        assert gguf.GGMLQuantizationType(number).name == dtype and ledger.count_bits(dtype, (2, length)) == 16 * size


@pytest.mark.parametrize("dtype", sorted(DEQUANTISABLE_DTYPES))
def test_any_range_of_a_tensor_is_dequantised(dtype):
    data = np.random.default_rng(0).integers(0, 60, ledger.count_bits(dtype, (3, 256)) // 8, np.uint8)
    expected = gguf.dequantize(data, gguf.GGMLQuantizationType[dtype]).tobytes()
    _, content = dequantise_tensor(ledger.Tensor("file", "name", dtype, (3, 256), ""), Bytes(data.tobytes()))
    assert content.read_all() == expected and content.read(1028, 1500) == expected[1028:2528]


@pytest.mark.parametrize("alignment", [None, 8, 256])
def test_state_is_what_the_format_page_describes(tmp_path, alignment):
    repository = ledger.init(save_model(tmp_path / "model", alignment=alignment).parent)
    assert second_verifier.verify_directory(repository.folder, {repository.head.key}) == 1
    assert repository.tensors()["a"].value[:2] == ("Q8_0", (3, 64))


def test_every_byte_is_covered(path):
    original, recorded = path.read_bytes(), ledger.init(path.parent).state().digest
    for offset in range(0, len(original), 11):
        path.write_bytes(original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :])
        assert ledger.list_checkpoint(path.parent).scan()[0].digest != recorded


def test_damage_is_named_and_restored(path):
    repository, original, tensor = ledger.init(path.parent), path.read_bytes(), read_tensors(path)["b"]
    for offset, name in ((tensor.data_offset, "b"), (tensor.data_offset + tensor.n_bytes, "b (padding)")):
        flip_bit(path, offset=offset)
        assert [(finding.code, finding.tensor) for finding in repository.verify().findings] == [
            ("tensor_changed", name)
        ]
        repository.restore()
    flip_bit(path, offset=original.index(b"llama"))
    assert get_finding_codes(path.parent) == ["header_changed"]
    path.write_bytes(original[:-100])
    assert get_finding_codes(path.parent) == ["file_changed"]
    assert repository.restore() and path.read_bytes() == original


@pytest.mark.parametrize("dtype", ["Q8_0", "Q5_0", "F16"])
def test_commit_measures_dequantised_drift_and_travels_by_patch_and_remote(path, tmp_path, dtype):
    base = shutil.copytree(path.parent, tmp_path / "base")
    repository, original, old = ledger.init(path.parent), hash_files(base), read_values(path)["a"]
    delta = read_values(save_model(path.parent, DTYPES | {"a": dtype}, seed=1))["a"] - old
    drifts = [{change.name: change.drift for change in repository.commit("tuned").tensors}["a"]]
    drifts += [entry.drift for entry in (*repository.diff(), *ledger.diff(path.parent, base)) if entry.name == "a"]
    assert [drift["l2"] for drift in drifts] == pytest.approx([np.linalg.norm(delta)] * 3)
    assert drifts[0]["changed"] == np.count_nonzero(delta) and run_command("diff", path.parent).code == 0
    repository.export(tmp_path / "patch", 0)
    ledger.apply(base, tmp_path / "patch")
    repository.push(tmp_path / "remote")
    clone = ledger.clone(tmp_path / "remote", tmp_path / "clone")
    assert hash_files(base) == hash_files(clone.folder) == hash_files(path.parent)
    clone.rollback()
    assert hash_files(clone.folder) == original and clone.verify(deep=True).ok


def test_many_small_quantised_tensors_are_measured(tmp_path):
    names = [f"t{index}" for index in range(70)]
    path = save_gguf(make_weights(0, names, (1, 32)), tmp_path / "model" / "m.gguf", dict.fromkeys(names, "Q4_0"))
    repository = ledger.init(path.parent)
    save_gguf(make_weights(1, names, (1, 32)), path, dict.fromkeys(names, "Q4_0"))
    assert [change.drift["type"] for change in repository.commit("tuned").tensors] == ["numeric"] * 70


def test_change_replaces_bytes_and_refuses_another_layout(path, repository):
    """`repository` is the same directory, with a safetensors file too."""
    with pytest.raises(ledger.UsageError, match="Q8_0"), repository.change("copy") as change:
        change.copy("a", ledger.Donor(save_model(path.parent.parent / "donor").parent).source("a"))
    assert {tensor.file for tensor in repository.tensors().values()} == {"model.safetensors"}
    repository = ledger.init(path.parent.parent / "donor")
    with repository.change("zero") as change:
        change.write("a", bytes(len(change.read("a"))))
    assert not read_values(repository.folder / "model.gguf")["a"].any()
    with pytest.raises(ledger.UsageError, match=r"model\.gguf"), repository.change("cast") as change:
        change.put("a", np.zeros((3, 64), np.float32))
    with pytest.raises(ledger.ProvenanceError):
        ledger.Assembly([ledger.Part(ledger.Donor(repository.folder).source("a"), [0])], 1)


def test_split_model_is_tracked_whole_or_refused(tmp_path):
    directory = save_model(tmp_path / "model", split_max_tensors=2, small_first_shard=True).parent
    repository, original = ledger.init(directory), hash_files(directory)
    assert repository.tensors()["d"].file == "model-00003-of-00004.gguf"
    increment_tensors(repository, "d", "norm")
    repository.rollback()
    assert hash_files(directory) == original
    (directory / "model-00002-of-00004.gguf").unlink()
    with pytest.raises(ledger.FormatError, match="00002-of-00004"):
        repository.commit("incomplete")


def test_unknown_type_is_tracked_as_bytes():
    header = parse(build_file(tensors=[(b"new", [7], 200, 0), (b"known", [8], 0, 64)], data=bytes(96)))
    assert [location[:2] for location in header.locations.values()] == [("U8", (64,)), ("F32", (8,))]


def test_header_is_parsed_without_the_tensors_and_across_reads():
    tokens = struct.pack("<IIQ", 9, 8, 3000) + encode_string(b"x" * 999) * 3000
    data = build_file([(b"tokens", tokens)], [(b"t", [8], 0, 0)], bytes(32))
    header = parse(data)
    assert header.raw == data[:-32] and read_header(Bytes(header.raw), len(data), "m.gguf") == header
    assert header.build_variant({"t": ("F32", (8,))}, {}) == header.raw


def test_truncated_or_extended_file_is_refused_by_name(path):
    data = path.read_bytes()
    unpadded_size = parse(data).locations["norm (padding)"].start
    assert "norm (padding)" not in parse(data[:unpadded_size]).locations
    for damaged in (*(data[:size] for size in range(len(data)) if size != unpadded_size), data + b"\0"):
        with pytest.raises(ledger.FormatError, match="some/path"):
            parse(damaged)


HOSTILE_FILES = {
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
    "version is 1": build_file(version=1),
    "version is 50331648": build_file(version=3 << 24),
    "65,536": build_file(counts=(2**63, 0)),
    "4,000,000": build_file([(b"k", struct.pack("<IIQ", 9, 8, 2**40))]),
    "100,000,000": build_file([(b"k", struct.pack("<IIQQ", 9, 8, 2, 2**64 - 1))]),
    "1,024": build_file([(b"k" * 1025, b"")]),
    "nested": build_file([(b"k", struct.pack("<IIQ", 9, 9, 1))]),
    "twice": build_file(tensors=[(b"t", [8], 0, 0), (b"t", [8], 0, 32)], data=bytes(64)),
    "alignment": build_file([(b"general.alignment", struct.pack("<II", 4, 0))]),
    "5 dimensions": build_file(tensors=[(b"t", [1] * 5, 0, 0)]),
    "2\\^53": build_file(tensors=[(b"t", [0, 2**60], 0, 0)]),
    "blocks": build_file(tensors=[(b"t", [16, 2], 8, 0)], data=bytes(64)),
    "reserved": build_file(tensors=[(b"t (padding)", [8], 0, 0)], data=bytes(32)),
    "no tensor": build_file(tensors=[(b"t", [8], 0, 32)], data=bytes(64)),
    "tensor overlaps": build_file(tensors=[(b"overlaps", [16], 0, 0), (b"u", [8], 0, 32)], data=bytes(64)),
    "tensor hole": build_file(tensors=[(b"hole", [8], 0, 0), (b"u", [8], 0, 64)], data=bytes(96)),
}


@pytest.mark.parametrize("cause", HOSTILE_FILES)
def test_hostile_header_is_refused_with_its_cause(cause):
    with pytest.raises(ledger.FormatError, match=cause):
        parse(HOSTILE_FILES[cause])


def test_fuzzed_header_is_refused_or_covers_the_file(path):
    original, rng, accepted_count = path.read_bytes(), random.Random(0), 0
    header_size = len(parse(original).raw)
    for _ in range(3000):
        data = bytearray(original)
        for offset in rng.sample(range(header_size), rng.randint(1, 3)):
            patch = rng.choice([rng.randbytes(1), b"\0", b"\xff" * 8, bytes([rng.randrange(13)])])
            data[offset : offset + len(patch) + rng.choice([0] * 8 + [1, -1])] = patch
        with suppress(ledger.FormatError):
            header, accepted_count = parse(data), accepted_count + 1
            parts = (data[location.start :][: location.size] for location in header.locations.values())
            assert header.raw + b"".join(parts) == data
            assert all(ledger.count_bits(*location[:2]) == 8 * location.size for location in header.locations.values())
    assert 100 < accepted_count < 2900


def test_verify_and_status_import_neither_gguf_nor_numpy(path):
    ledger.init(path.parent)
    code = "import ledger, sys; r = ledger.open(sys.argv[1]); assert r.verify().ok and r.status().clean\n"
    subprocess.run(
        [sys.executable, "-c", code + "assert not {'gguf', 'numpy'} & {*sys.modules}", path.parent], check=True
    )


@pytest.fixture
def format_1(tmp_path):
    """Release 0.1 wrote this. Beside the safetensors are a Git LFS pointer, and a GGUF file that record 1 updated."""
    with tarfile.open(Path(__file__).parent / "gguf" / "1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    ledger.Keyring().trust(tmp_path / "key.pub")
    return ledger.open(tmp_path / "model")


def test_format_1_blob_verifies_rolls_back_and_takes_commits(format_1, tmp_path):
    directory, original = format_1.folder, hash_files(format_1.folder)
    assert format_1.verify(deep=True).ok and format_1.status().clean and format_1.commit("nothing") is None
    assert not ledger.diff(directory, directory, base=1) and not ledger.diff(directory, directory, rev=1)
    assert format_1.commit("the same", format_1.checkout(tmp_path / "copy")) is None
    (directory / "README.md").write_text("notes")
    assert [change.file for change in format_1.commit("notes").changes] == ["README.md"]
    flip_bit(directory / "model.gguf", offset=-1)
    assert get_finding_codes(directory) == ["file_changed"] and format_1.restore()
    assert increment_tensors(format_1, "a").details["removed_copies"] == ["model.gguf", "pointer.gguf"]
    save_model(directory)
    assert "a" in {change.name for change in format_1.commit("a new export").tensors}
    format_1.rollback(to=1)
    assert hash_files(directory) == original and format_1.verify(deep=True).ok and format_1.status().clean
    assert second_verifier.verify_directory(directory, {format_1.head.key, format_1.record(0).key})
    format_1.push(tmp_path / "remote")
    assert ledger.clone(tmp_path / "remote", tmp_path / "clone").verify(deep=True).ok


def test_format_1_patch_of_a_blob_applies(format_1, tmp_path):
    original, untracked = hash_files(format_1.folder), format_1.checkout(tmp_path / "untracked", 0)
    format_1.rollback()
    for directory in (format_1.folder, untracked):
        ledger.apply(directory, tmp_path / "gguf.patch")
        assert hash_files(directory) == original
