"""A key-value memory whose keys are a model's hidden states, sealed to the weights that encode them."""

import hashlib
import json
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

import ledger
from ledger import (
    FormatError,
    Json,
    Sealed,
    SealError,
    StrPath,
    UsageError,
    compute_sha256,
    format_count,
    require_outside,
    write_file,
)
from surgery.data.tokenization import TextEncoder, Tokens
from surgery.memory.trunk import Trunk
from surgery.models.language_model import VersionedLanguageModel
from surgery.runtime.numerics.kernels import apply_linear

_KIND = "memory/1"
_MAX_SCORES = 1 << 24  # In memory at a time.
_ADVICE = "Roll back, or call `reencode()`. `Memory.restore(..., verify=False)` opens a snapshot for that"


class Recalled(NamedTuple):
    """An entry that `Memory.recall` returns."""

    text: str
    value: Any
    score: float
    """The cosine of the two keys."""


class Memory:
    """A store of JSON values, retrieved by the nearest text.

    Args:
        patient: A model from `surgery.open`.
        layer: The layer whose output gives the keys. By default, the one at a quarter of the depth.

    Raises:
        SealError: From each write and recall, if the model no longer has the encoder that computed the keys.
        UncommittedChanges: Likewise, if the model has changes in memory.
    """

    def __init__(self, patient: VersionedLanguageModel, layer: int | None = None) -> None:
        self.trunk = Trunk(patient, len(patient.adapter.layers) // 4 if layer is None else layer)
        self._verify = True
        self._rows: dict[str, int] = {}
        self._values: list[str] = []  # As JSON, so that a caller can't change a stored value.
        self._keys = torch.empty(0, 0)
        self.reencode()

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"<Memory of {format_count(len(self), 'text')}, keyed at layer {self.trunk.layer}>"

    def write(self, entries: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Store JSON values by text, replacing earlier ones. An invalid entry raises `UsageError` and stores none."""
        try:
            serialized = {
                _normalize_text(text): json.dumps(value, allow_nan=False) for text, value in dict(entries).items()
            }
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"entries must be a dict from texts to JSON values: {error}") from None
        new_texts = [text for text in serialized if text not in self._rows]
        tokens = self._tokenize(new_texts)
        keys, size = self._encode(tokens), len(self) + len(new_texts)
        self._require_encoder()  # After encoding, so that it also detects a concurrent change.
        if size > len(self._keys):  # Doubling keeps many small writes linear.
            self._keys = torch.cat([self._keys, keys.new_empty(size, keys.shape[1])])
        self._keys[len(self) : size] = keys
        self._token_digest ^= _hash_token_rows(tokens, len(self))
        self._rows |= {text: row for row, text in enumerate(new_texts, len(self))}
        self._values += [""] * len(new_texts)
        for text, value in serialized.items():
            self._values[self._rows[text]] = value

    def recall(self, query: str, k: int = 1) -> list[Recalled]:
        """The `k` entries nearest to `query`, nearest first. Raises `UsageError` if it is blank or too long."""
        return self.recall_many([query], k)[0]

    def recall_many(self, queries: Sequence[str], k: int = 1) -> list[list[Recalled]]:
        """`recall` for each of `queries`, encoded in batches."""
        if isinstance(queries, str):
            raise UsageError("queries must be a list of texts, not one text")
        if type(k) is not int or k < 1:
            raise UsageError(f"k must be a positive integer, not {k!r}")
        query_keys = self._encode(self._tokenize([_normalize_text(query) for query in queries]))
        if self._verify:
            self._require_encoder()
        if not self or not len(query_keys):
            return [[] for _ in query_keys]
        if query_keys.shape[1] != self._keys.shape[1]:
            raise SealError("the keys come from a model of another width: `reencode()` recomputes them")
        texts, results = list(self._rows), []
        for batch in query_keys.split(max(1, _MAX_SCORES // len(self))):
            scores, rows = apply_linear(batch, self._keys[: len(self)]).topk(min(k, len(self)))
            for pairs in map(zip, rows.tolist(), scores.tolist()):
                results.append([Recalled(texts[row], json.loads(self._values[row]), score) for row, score in pairs])
        return results

    def reencode(self) -> None:
        """Recompute every key from its text, with the model's current weights."""
        # The encoder is identified first: if another process changes it meanwhile, the next use raises.
        state = self.trunk.tracked_model.require_committed(quick=True).state
        fingerprint, weights = self.trunk.fingerprint, self.trunk.weights
        tokens = self._tokenize(list(self._rows))
        self._keys, self._token_digest = self._encode(tokens), _hash_token_rows(tokens)
        self._fingerprint, self._weights = fingerprint, weights
        self._verified_state, self._verify = state, True

    def snapshot(self, path: StrPath) -> None:
        """Write the memory to `path`, sealed to its encoder. Raises `UsageError` inside the model's directory."""
        entries = np.frombuffer(json.dumps([list(self._rows), self._values]).encode(), np.uint8)
        tokens = f"{self._token_digest:064x}"
        meta = {"kind": _KIND, "layer": self.trunk.layer, "weights": self._weights, "tokens": tokens}
        data = ledger.seal({"keys": self._keys[: len(self)], "entries": entries}, self._fingerprint, meta)
        write_file(require_outside(self.trunk.tracked_model.ledger.folder, path), [data])

    @classmethod
    def restore(cls, patient: VersionedLanguageModel, path: StrPath, *, verify: bool = True) -> "Memory":
        """Open a snapshot.

        Args:
            patient: A model from `surgery.open`.
            path: The file that `snapshot` wrote.
            verify: If False, skip the seal's checks. Until `reencode()`, the keys may then be wrong, and both writes
                and new snapshots are still checked against the old encoder.

        Raises:
            SealError: The file's digest is missing or wrong, or the model has another encoder.
            FormatError: The file isn't a memory snapshot.
        """
        sealed = _unseal(Path(path).read_bytes(), verify)
        texts, values, meta = _parse_snapshot(sealed, path)
        depth = len(patient.adapter.layers)
        memory = cls(patient, min(meta["layer"], depth - 1))
        memory._rows, memory._values = {text: row for row, text in enumerate(texts)}, values
        memory._keys, memory._token_digest = torch.tensor(sealed.arrays["keys"]), int(meta["tokens"], 16)
        memory._fingerprint, memory._weights = sealed.fingerprint, meta["weights"]
        memory._verified_state, memory._verify = "", verify
        if verify:
            memory._require_encoder()
        return memory

    def _require_encoder(self) -> None:
        state = self.trunk.tracked_model.require_committed(quick=True).state
        if state == self._verified_state:
            return
        if not self._fingerprint:
            raise SealError("this memory comes from a damaged snapshot, so its keys are unverified until `reencode()`")
        if self.trunk.fingerprint != self._fingerprint:
            cause = _describe_encoder_change(self.trunk, self._weights)
            raise SealError(f"this memory's keys come from another encoder: {cause}. {_ADVICE}")
        if _hash_token_rows(self._tokenize(list(self._rows))) != self._token_digest:
            raise SealError(f"this memory's keys come from another tokenizer, with other token ids. {_ADVICE}")
        self._verified_state = state

    def _tokenize(self, texts: Sequence[str]) -> list[Tokens]:
        """The first position is an attention sink, so each text follows a token that is no part of its key."""
        tokenizer = self.trunk.tracked_model.tokenizer
        start_id = next((token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id) if token is not None), 0)
        return [(start_id, *row) for row in TextEncoder(tokenizer).encode_texts(texts)]

    def _encode(self, rows: Sequence[Tokens]) -> Tensor:
        """Unit keys [rows, hidden]: the mean direction of each row's states."""
        keys = torch.empty(len(rows), self.trunk.tracked_model.adapter.hidden_size)
        for index, states in self.trunk.iterate_states(rows):
            keys[index] = normalize(states[1:], dim=-1).sum(0)
        return normalize(keys, dim=-1)


def _normalize_text(text: object) -> str:
    if not isinstance(text, str) or not text.strip() or text != text.encode(errors="replace").decode():
        raise UsageError(f"a text or query must be valid Unicode and not blank, not {text!r:.60}")
    return unicodedata.normalize("NFC", text.strip())


def _hash_token_rows(rows: Sequence[Tokens], first: int = 0) -> int:
    """The XOR of the numbered rows' hashes, so that it can be updated as rows are added."""
    total = 0
    for number, row in enumerate(rows, first):
        total ^= int(compute_sha256(json.dumps([number, row]).encode()), 16)
    return total


def _unseal(data: bytes, verify: bool) -> Sealed:
    try:
        return ledger.unseal(data, None)
    except SealError:
        # The digest is wrong, or was truncated. Whatever can still be read is returned with no fingerprint.
        for body in () if verify else (data[:-32], data):
            with suppress(SealError):
                sealed = ledger.unseal(body + hashlib.sha256(body).digest(), None)
                return Sealed(sealed.arrays, sealed.meta, "")
        raise


def _parse_snapshot(sealed: Sealed, path: StrPath) -> tuple[list[str], list[str], Json]:
    with suppress(KeyError, ValueError):
        if sealed.meta["kind"] == _KIND and sealed.meta.keys() >= {"layer", "weights", "tokens"}:
            texts, values = json.loads(sealed.arrays["entries"].tobytes())
            if len(set(texts)) == len(values) == len(sealed.arrays["keys"]):
                return texts, values, sealed.meta
    raise FormatError(f"{path} isn't a memory snapshot that this release can read")


def _describe_encoder_change(trunk: Trunk, expected: Mapping[str, str]) -> str:
    """Name the records that changed the trunk's weights from their `expected` digests."""
    actual, revision = trunk.weights, trunk.tracked_model.record.number
    differing = {name for name in {*expected, *actual} if expected.get(name) != actual.get(name)}
    history = trunk.tracked_model.ledger.log()[revision:0:-1]
    if not differing:
        last = next((record for record in history if any(diff.file == "config.json" for diff in record.files)), None)
        return "the settings in config.json differ" + (f", last changed by record {last.number}" if last else "")
    causes = []
    for record in history:
        if diffs := [diff for diff in record.tensors if diff.name in differing]:
            names = f"{diffs[0].name}" + (f" and {len(diffs) - 1:,} more" if diffs[1:] else "")
            causes.append(f"record {record.number} ({record.kind}: {record.message:.60}) changed {names}")
            differing -= {d.name for d in diffs if (d.before and d.before.sha256) == expected.get(d.name or "")}
    if differing:
        return f"no revision of this model up to {revision} had their {min(differing)}"
    return "; ".join(causes[::-1] if len(causes) < 4 else [causes[-1], f"{len(causes) - 2:,} more followed", causes[0]])
