"""Signed documents: canonical JSON that names its type, its format version and the key that signed it. No I/O."""

__lazy_modules__ = ["msgspec"]

import json
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from typing import TypedDict

import msgspec
import rfc8785
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from ledger.core.segments import Json, compute_sha256
from ledger.errors import FormatError, IntegrityError, UsageError
from ledger.utils.documents import decode_json

FORMAT = 2
"""The format version that this release writes. It reads every earlier one."""


def encode_canonical(fields: Json) -> bytes:
    try:
        return rfc8785.dumps(fields)
    except (rfc8785.CanonicalizationError, RecursionError) as error:
        raise UsageError(f"only JSON values with finite numbers can be signed: {error}") from None


def _encode_changes(changes: list[Json]) -> bytes:
    """`encode_canonical` at a tenth of the cost, for the ledger's own changes: ASCII keys and finite numbers."""

    def format_float(text: str) -> msgspec.Raw:
        # The two notations agree on a fraction without an exponent.
        is_same = "e" not in text and not text.endswith(".0")
        return msgspec.Raw(text.encode() if is_same else rfc8785.dumps(float(text)))

    return msgspec.json.encode(
        msgspec.json.Decoder(float_hook=format_float).decode(msgspec.json.encode(changes)), order="sorted"
    )


def _encode_document(fields: Json) -> bytes:
    if not isinstance(fields.get("tensors"), list) or len(fields["tensors"]) < 64:
        return encode_canonical(fields)
    encoded = {n: _encode_changes(v) if n == "tensors" else encode_canonical(v) for n, v in fields.items()}
    return msgspec.json.encode({name: msgspec.Raw(data) for name, data in encoded.items()}, order="sorted")


def get_key_id(key: Ed25519PublicKey) -> str:
    """A key is known by its 32 bytes, in hex."""
    return key.public_bytes_raw().hex()


def format_untrusted_key(key: str) -> str:
    return (
        f"key {key}, which is untrusted or revoked here. If a source outside the model directory confirms that this "
        "whole fingerprint is the signer's, run `ledger key trust FINGERPRINT`. If the key leaked, see `ledger endorse`"
    )


class _Envelope(TypedDict):
    body: str
    signature: str


@dataclass(frozen=True)
class SignedDocument:
    body: bytes
    signature: str

    @classmethod
    def sign(cls, document_type: str, fields: Json, key: Ed25519PrivateKey) -> "SignedDocument":
        envelope: Json = {
            "type": f"weightledger.{document_type}",
            "format": FORMAT,
            "key": get_key_id(key.public_key()),
        }
        body = (_encode_document if document_type == "record" else encode_canonical)(fields | envelope)
        return cls(body, key.sign(body).hex())

    @classmethod
    def from_text(cls, text: bytes, description: str) -> "SignedDocument":
        try:
            envelope = decode_json(text, _Envelope)
        except ValueError:
            raise FormatError(f"{description} isn't a document that weightledger signed") from None
        return cls(envelope["body"].encode(), envelope["signature"])

    def to_text(self) -> bytes:
        return json.dumps({"body": self.body.decode(), "signature": self.signature}).encode() + b"\n"

    @cached_property
    def digest(self) -> str:
        return compute_sha256(self.body)

    def verify_signature(self, document_type: str, description: str) -> Json:
        """The fields, if the key that they name signed them. Whether that key is trusted is the caller's question."""
        try:
            fields: Json = json.loads(self.body)
            signature = bytes.fromhex(self.signature)
            Ed25519PublicKey.from_public_bytes(bytes.fromhex(fields["key"])).verify(signature, self.body)
            intact = signature.hex() == self.signature and type(fields["format"]) is int
        except (InvalidSignature, ValueError, LookupError, TypeError, RecursionError):
            intact = False
        if not intact:
            raise IntegrityError(f"{description} was altered: its signature doesn't match it")
        if fields.get("type") != f"weightledger.{document_type}":
            raise IntegrityError(f"{description} isn't a {document_type}")
        return fields

    def verify_trusted(self, document_type: str, description: str, trusted: Container[str]) -> Json:
        """The fields, if a trusted key signed them in a format that this release reads."""
        fields = self.verify_signature(document_type, description)
        if fields["key"] not in trusted:
            raise IntegrityError(f"{description} is signed by {format_untrusted_key(fields['key'])}")
        require_known_format(fields, description)
        return fields


def is_known_format(fields: Json) -> bool:
    return fields["format"] in range(1, FORMAT + 1)


def require_known_format(fields: Json, description: str) -> None:
    if not is_known_format(fields):
        raise FormatError(
            f"{description} is in format version {fields['format']}, newer than the version {FORMAT} "
            "that this release reads: upgrade weightledger"
        )
