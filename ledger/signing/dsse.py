"""DSSE envelopes of in-toto statements."""

import base64
import hashlib

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from ledger.core.segments import Json

STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
_PAYLOAD_TYPE = "application/vnd.in-toto+json"


def encode_preauthentication(payload: bytes) -> bytes:
    """The bytes that a DSSE signature covers. They aren't JSON, so the signature is never valid for a record."""
    return b"DSSEv1 %d %b %d %b" % (len(_PAYLOAD_TYPE), _PAYLOAD_TYPE.encode(), len(payload), payload)


def build_envelope(payload: bytes, signature: bytes, key_id: str = "") -> Json:
    return {
        "payload": base64.b64encode(payload).decode(),
        "payloadType": _PAYLOAD_TYPE,
        "signatures": [{"sig": base64.b64encode(signature).decode(), "keyid": key_id}],
    }


def sign_statement(payload: bytes, key: Ed25519PrivateKey) -> Json:
    """The envelope of the serialized statement `payload`. Go's verifiers know a key by its OpenSSH fingerprint."""
    ssh_key = base64.b64decode(key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).split()[1])
    key_id = "SHA256:" + base64.b64encode(hashlib.sha256(ssh_key).digest()).decode().rstrip("=")
    return build_envelope(payload, key.sign(encode_preauthentication(payload)), key_id)
