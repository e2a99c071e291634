"""OpenSSF model signatures: an in-toto statement in a Sigstore bundle, signed with ECDSA."""

import os
from contextlib import suppress
from pathlib import Path

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from ledger.core.segments import Json, compute_sha256
from ledger.errors import UsageError
from ledger.signing.dsse import build_envelope, encode_preauthentication
from ledger.signing.pem import encode_public_key, load_private_key, save_private_key
from ledger.utils.durable import write_file
from ledger.utils.paths import StrPath

_HASHES = {"secp256r1": hashes.SHA256(), "secp384r1": hashes.SHA384(), "secp521r1": hashes.SHA512()}


def load_ecdsa_key(home: Path, key_file: StrPath | None) -> tuple[ec.EllipticCurvePrivateKey, Path | None]:
    path = home / "openssf.pem" if key_file is None else Path(key_file)
    if key_file is None and not path.exists():
        with suppress(FileExistsError):
            save_private_key(path, ec.generate_private_key(ec.SECP256R1()), os.environ.get("LEDGER_KEY_PASSWORD"))
    if not path.is_file():
        raise UsageError(f"there is no key file {path}")
    key = load_private_key(path.read_bytes(), str(path))
    if not isinstance(key, ec.EllipticCurvePrivateKey) or key.curve.name not in _HASHES:
        raise UsageError(f"{path} isn't an ECDSA key on P-256, P-384 or P-521, which OpenSSF signatures need")
    if key_file is not None:
        return key, None
    write_file(path.with_suffix(".pub"), [encode_public_key(key.public_key())])
    return key, path.with_suffix(".pub")


def build_bundle(payload: bytes, key: ec.EllipticCurvePrivateKey) -> Json:
    signature = key.sign(encode_preauthentication(payload), ec.ECDSA(_HASHES[key.curve.name]))
    return {
        "mediaType": "application/vnd.dev.sigstore.bundle.v0.3+json",
        "verificationMaterial": {
            "publicKey": {"hint": compute_sha256(encode_public_key(key.public_key()))},
            "tlogEntries": [],
        },
        "dsseEnvelope": build_envelope(payload, signature),
    }
