"""Making keys, and signing releases with them."""

import hashlib
import json
import os
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from planforge.errors import ConfigError, PlanforgeError
from planforge.io import digests, records
from planforge.runtime import signed_envelope
from planforge.runtime.manifest import MANIFEST_FILE
from planforge.runtime.signed_envelope import Envelope
from planforge.runtime.verify import verify


def generate_key(path: Path) -> Path:
    """Writes the private key, and returns the path of the public one."""
    public = Path(f"{path}.pub")
    for existing in filter(os.path.lexists, (path, public)):
        raise PlanforgeError(f"{existing} exists, and a key is never overwritten. Name another.")
    key, plain = Ed25519PrivateKey.generate(), serialization.NoEncryption()
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as stream:
        stream.write(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, plain))
    public.write_bytes(
        key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    )
    return public


def key_id(key: Ed25519PublicKey) -> str:
    encoded = key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(encoded).hexdigest()


def read_private_key(path: Path) -> Ed25519PrivateKey:
    return _parse(path.read_bytes(), str(path))


def key_from_environment(variable: str, expected_id: str | None) -> Ed25519PrivateKey:
    """The variable holds the key or its path. No message quotes it, as it may be the key."""
    value, setting = os.environ.get(variable, ""), "release.signing_key_env"
    if "-----BEGIN" in value:
        key = _parse(value.encode(), f"${variable}")
    elif os.path.isfile(value):
        key = _parse(Path(value).read_bytes(), f"the file that ${variable} names")
    else:
        state = "holds neither a key nor a file's path" if value else "is not set"
        fix = "set it to the private key that `planforge keygen` wrote, or to its path."
        raise ConfigError(setting, variable, f"that environment variable {state}.", fix)
    if expected_id not in (None, key_id(key.public_key())):
        problem = "its key is not the private half of release.public_key."
        raise ConfigError(setting, variable, problem, "set it to that key.")
    return key


def _parse(content: bytes, origin: str) -> Ed25519PrivateKey:
    try:
        key = serialization.load_pem_private_key(content, password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise PlanforgeError(
            f"{origin} is not an unencrypted Ed25519 private key in PEM form. "
            "Use the KEY that `planforge keygen` wrote, not KEY.pub."
        )
    return key


def sign(folder: Path, key: Ed25519PrivateKey) -> None:
    """Only an intact release is signed. Signatures by other keys are kept."""
    manifest = verify(folder)
    files = {MANIFEST_FILE: digests.of_file(folder / MANIFEST_FILE), **manifest.files}
    statement = {
        "_type": signed_envelope.STATEMENT_TYPE,
        "subject": [{"name": name, "digest": {"sha256": sha}} for name, sha in files.items()],
        "predicateType": signed_envelope.PREDICATE_TYPE,
        "predicate": {"target": manifest.target, "backend": manifest.backend.name},
    }
    payload, earlier = json.dumps(statement).encode(), signed_envelope.read_envelope(folder)
    # An earlier payload is never signed as it stands: nothing has vouched for it.
    signatures = dict(earlier.signatures if earlier and earlier.payload == payload else ())
    signatures[key_id(key.public_key())] = key.sign(Envelope(payload, ()).signed_bytes)
    envelope = Envelope(payload, tuple(signatures.items()))
    records.write_atomically(folder / signed_envelope.SIGNATURE_FILE, envelope.encode())
