"""A verifier written from docs/format.md alone. It shares no code with the ledger."""

import hashlib
import io
import itertools
import json
import sqlite3
from contextlib import closing

import gguf
import zstandard
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey


def compute_digest(data):
    return hashlib.sha256(data).hexdigest()


def encode_canonical(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def build_entries(segments):
    """`held` maps (file, tensor name or None) to a change's side."""
    entries = {}
    for (path, name), side in segments.items():
        if name is None:
            rows = [
                [n, t["dtype"], t["shape"], t["sha256"]]
                for (p, n), t in segments.items()
                if p == path and n is not None
            ]
            entries[path] = encode_canonical([side["size"], side["sha256"], sorted(rows) if side["header"] else None])
    return entries


def compute_state_digest(segments):
    return compute_digest(
        encode_canonical(
            sorted([path, compute_digest(entry.encode())] for path, entry in build_entries(segments).items())
        ).encode()
    )


def scan_gguf(file):
    """llama.cpp's own reader locates the tensors."""
    reader, data = gguf.GGUFReader(file), file.read_bytes()
    header = data[: reader.data_offset]
    sides = {None: {"size": len(header), "sha256": compute_digest(header), "header": True}}
    for tensor in reader.tensors:
        end = tensor.data_offset + tensor.n_bytes
        digest, shape = compute_digest(data[tensor.data_offset : end]), tensor.shape.tolist()[::-1]
        sides[tensor.name] = {"dtype": tensor.tensor_type.name, "shape": shape, "sha256": digest}
        if padding := data[end : end + -end % int(reader.alignment)]:
            sides[f"{tensor.name} (padding)"] = {
                "dtype": "U8",
                "shape": [len(padding)],
                "sha256": compute_digest(padding),
            }
    return sides


def scan_directory(directory, recorded):
    segments = {}
    for file in directory.rglob("*"):
        parts = file.relative_to(directory).parts
        if file.is_dir() or parts[0] in (".ledger", ".cache", "model.sig") or {".git", ".DS_Store"} & set(parts):
            continue
        path, data = "/".join(parts), file.read_bytes()
        if "/.ledger/store/data/" in path:
            continue
        if path.endswith(".gguf") and recorded.get((path, None), {}).get("header", True):
            segments |= {(path, name): side for name, side in scan_gguf(file).items()}
            continue
        is_header = path.endswith(".safetensors")
        start = end = 8 + int.from_bytes(data[:8], "little") if is_header else len(data)
        segments[path, None] = {"size": start, "sha256": compute_digest(data[:start]), "header": is_header}
        tensors = {k: v for k, v in json.loads(data[8:start]).items() if k != "__metadata__"} if is_header else {}
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1]["data_offsets"]):
            assert start + tensor["data_offsets"][0] == end
            stored = data[end : (end := start + tensor["data_offsets"][1])]
            segments[path, name] = {
                "dtype": tensor["dtype"],
                "shape": tensor["shape"],
                "sha256": compute_digest(stored),
            }
        assert end == len(data)
    return segments


def drop_git_files(segments):
    return {
        key: side
        for key, side in segments.items()
        if key[0].split("/")[-1] not in (".gitattributes", ".gitignore", ".gitmodules")
    }


def is_endorsement(record):
    return record["kind"] == "endorse" and record["format"] > 1


def check_keys(records, trusted):
    covered, limit = set(), len(records)
    for record in reversed(records):
        assert record["key"] in trusted or record["key"] in covered
        if is_endorsement(record) and (record["key"] in trusted or record["number"] <= limit):
            covered.update(record["details"]["keys"])
            limit = record["details"]["to"] if record["number"] <= limit else limit


def verify_directory(directory, trusted):
    """Returns the number of records, or raises."""
    with closing(sqlite3.connect(f"file:{directory}/.ledger/ledger.db?mode=ro", uri=True)) as database:
        rows = database.execute("SELECT number, digest, body, signature FROM records ORDER BY number").fetchall()
        files = dict(database.execute("SELECT path, entry FROM files"))
        versions = database.execute("SELECT version_num FROM alembic_version").fetchall()
    segments, previous, states = {}, None, []
    for position, (number, stored_digest, body, signature) in enumerate(rows):
        record = json.loads(body)
        assert record["type"] == "weightledger.record" and record["format"] in (1, 2)
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(record["key"])).verify(bytes.fromhex(signature), body.encode())
        assert position == number == record["number"] and stored_digest == compute_digest(body.encode())
        assert (record["previous"], record["state_before"]) == (previous, compute_state_digest(segments))
        changes = record["files"] + record["tensors"]
        for change in changes:
            assert (
                segments.pop(
                    (change.get("moved_from", change["file"]), change.get("renamed_from", change.get("name"))), None
                )
                == change["before"]
            )
            assert list(change["provenance"]) in (["drift"], ["certificate"])
        segments |= {(change["file"], change.get("name")): change["after"] for change in changes if change["after"]}
        assert record["state"] == compute_state_digest(segments)
        if record["kind"] == "rollback" or is_endorsement(record):
            assert record["state"] == states[record["details"]["to"]]
        if record["kind"] == "prune" and record["format"] > 1:
            assert all(type(n) is int and 0 <= n < number for n in record["details"]["revisions"])
        previous = stored_digest
        states.append(record["state"])
    assert rows and versions == [(f"format_{record['format']}",)] and files == build_entries(segments)
    check_keys([json.loads(row[2]) for row in rows], trusted)
    assert drop_git_files(scan_directory(directory, segments)) == drop_git_files(segments)
    return len(rows)


def decode_differences(data, base):
    """The bytes of a `differences` object without updates."""
    length = int.from_bytes(data[-40:-32], "little")
    description = json.loads(data[-40 - length : -40])
    width, shift, mask = {"F16": (2, 10, 31), "BF16": (2, 7, 255), "F32": (4, 23, 255)}[description["dtype"]]
    sign, result, offset = 1 << 8 * width - 1, bytearray(), 0

    def read_planes(stream, count, width):
        planes = stream.read(count * width)
        return [int.from_bytes(planes[index::count], "little") for index in range(count)]

    def toggle_order(bits):
        return bits ^ (sign - 1) if bits & sign else bits

    for index, size in enumerate(description["frames"]):
        block, frame = base[index << 20 : index + 1 << 20], data[offset : (offset := offset + size)]
        values = [int.from_bytes(block[start : start + width], "little") for start in range(0, len(block), width)]
        limit, outlier_count = int.from_bytes(frame[:2], "little"), int.from_bytes(frame[2:6], "little")
        stream = io.BytesIO(zstandard.decompress(frame[6:]))
        exponents = [value >> shift & mask for value in values]
        positions = sorted((i for i, exponent in enumerate(exponents) if exponent < limit), key=exponents.__getitem__)
        codes = read_planes(stream, len(positions), width)
        positions += itertools.accumulate(read_planes(stream, outlier_count, 4))
        for position, code in zip(positions, codes + read_planes(stream, outlier_count, width), strict=True):
            difference = -(code + 1) // 2 if code % 2 else code // 2
            values[position] = toggle_order((toggle_order(values[position]) + difference) % (2 * sign))
        result += b"".join(value.to_bytes(width, "little") for value in values)
    return bytes(result)
