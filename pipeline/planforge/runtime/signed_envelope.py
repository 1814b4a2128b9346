"""A release's signature: Ed25519 over an in-toto statement, in a DSSE envelope."""

import base64
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from planforge.errors import PlanforgeError
from planforge.runtime.manifest import MANIFEST_FILE

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

SIGNATURE_FILE = "signature.json"
PAYLOAD_TYPE = "application/vnd.in-toto+json"
STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "urn:planforge:release:v1"
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class Envelope:
    payload: bytes
    signatures: tuple[tuple[str, bytes], ...]  # each with the id of its key, which is only a hint

    @property
    def signed_bytes(self) -> bytes:
        """DSSE's pre-authentication encoding."""
        kind = PAYLOAD_TYPE.encode()
        return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(self.payload), self.payload)

    def encode(self) -> bytes:
        content = {
            "payloadType": PAYLOAD_TYPE,
            "payload": base64.b64encode(self.payload).decode(),
            "signatures": [
                {"keyid": name, "sig": base64.b64encode(signature).decode()}
                for name, signature in self.signatures
            ],
        }
        return json.dumps(content, indent=2).encode() + b"\n"


def read_envelope(folder: Path) -> Envelope | None:
    path = folder / SIGNATURE_FILE
    if not path.is_file() or path.is_symlink():
        return None
    try:
        content = json.loads(path.read_bytes())
        if content["payloadType"] != PAYLOAD_TYPE:
            raise ValueError("it holds no in-toto statement")
        # DSSE allows both of base64's alphabets, and this decoder takes both.
        decode = base64.urlsafe_b64decode
        signatures = ((str(s.get("keyid", "")), decode(s["sig"])) for s in content["signatures"])
        return Envelope(decode(content["payload"]), tuple(signatures))
    except _DAMAGE as error:
        raise PlanforgeError(f"{path} is damaged ({error!r}). Copy the release again.") from None


def check_signature(folder: Path, manifest: bytes, key: Path | None) -> Envelope | None:
    """Without a key, a signature need only be about this manifest, which lists the other files."""
    public, envelope = read_public_key(key) if key else None, read_envelope(folder)
    if envelope is None:
        if key:
            raise PlanforgeError(
                f"{folder} is not signed, so it cannot be checked against {key}. "
                "Get a signed copy, or sign it with `planforge sign`."
            )
        return None
    if public and not any(_holds(public, s, envelope) for _, s in envelope.signatures):
        raise PlanforgeError(
            f"{folder} has no valid signature by the key in {key}. Check that this is the "
            "signer's public key; if it is, do not use this copy."
        )
    if _signed_manifest(envelope.payload) != hashlib.sha256(manifest).hexdigest():
        raise PlanforgeError(
            f"{folder / MANIFEST_FILE} has changed since the release was signed, or "
            f"{SIGNATURE_FILE} is another release's. Copy the release again."
        )
    return envelope


def _signed_manifest(payload: bytes) -> str | None:
    try:
        statement = json.loads(payload)
        if (statement["_type"], statement["predicateType"]) != (STATEMENT_TYPE, PREDICATE_TYPE):
            return None
        return str({s["name"]: s["digest"]["sha256"] for s in statement["subject"]}[MANIFEST_FILE])
    except _DAMAGE:
        return None


def read_public_key(path: Path) -> "Ed25519PublicKey":
    try:
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
        from cryptography.hazmat.primitives.serialization import load_pem_public_key
    except ImportError:
        raise PlanforgeError(
            "checking a signature needs the cryptography package. Install the `signing` extra."
        ) from None
    fix = "Name the KEY.pub that `planforge keygen` wrote."
    try:
        key = load_pem_public_key(path.read_bytes())
    except OSError as error:
        raise PlanforgeError(f"the key {path} cannot be read: {error.strerror}. {fix}") from None
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise PlanforgeError(f"{path} is not an Ed25519 public key in PEM form. {fix}")
    return key


def _holds(key: "Ed25519PublicKey", signature: bytes, envelope: Envelope) -> bool:
    from cryptography.exceptions import InvalidSignature

    try:
        key.verify(signature, envelope.signed_bytes)
    except InvalidSignature:
        return False
    return True
