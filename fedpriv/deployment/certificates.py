"""Keys and certificates for TLS: a private authority, what it issues, and fingerprints."""

import datetime
import hashlib
import ipaddress
import os
import re
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes, PublicKeyTypes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedpriv.errors import FedprivError

_HOST_NAME = re.compile(r"(?!-)[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*", re.IGNORECASE)
# A certificate starts in the past, so that a peer whose clock is behind accepts it at once.
_CLOCK_SKEW = datetime.timedelta(days=1)


@dataclass(frozen=True)
class Identity:
    """A certificate and its private key. An authority is one too."""

    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @property
    def certificate_pem(self) -> bytes:
        return self.certificate.public_bytes(serialization.Encoding.PEM)

    def save(self, certificate_path: Path, key_path: Path) -> None:
        """Write both as PEM. An existing key is never replaced."""
        save_key(self.key, key_path)
        certificate_path.write_bytes(self.certificate_pem)

    @classmethod
    def load(cls, certificate_path: Path, key_path: Path) -> "Identity":
        certificate, key = load_certificate(certificate_path), load_key(key_path)
        if certificate.public_key() != key.public_key():
            raise FedprivError(f"{key_path} is not the key of the certificate {certificate_path}.")
        return cls(certificate, key)


def new_key() -> ec.EllipticCurvePrivateKey:
    """An ECDSA P-384 key, which TLS and Flower's node authentication both take."""
    return ec.generate_private_key(ec.SECP384R1())


def make_authority(name: str, *, days: int = 3650) -> Identity:
    """A self-signed authority that can issue certificates, but no further authorities."""
    key = new_key()
    builder = (
        _builder(name, key.public_key(), days, authority=True)
        .issuer_name(_subject(name))
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
    )
    return Identity(builder.sign(key, hashes.SHA384()), key)


def issue(
    authority: Identity,
    names: Sequence[str],
    *,
    server: bool = True,
    client: bool = False,
    days: int = 825,
) -> Identity:
    """A new key, with a certificate valid for each host name or IP address in `names`."""
    if not names:
        raise FedprivError("A certificate needs at least one host name or IP address.")
    alternatives = x509.SubjectAlternativeName([_general_name(name) for name in names])
    purposes = [ExtendedKeyUsageOID.SERVER_AUTH] if server else []
    purposes += [ExtendedKeyUsageOID.CLIENT_AUTH] if client else []
    signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.key.public_key())
    key = new_key()
    builder = (
        _builder(names[0], key.public_key(), days, authority=False)
        .issuer_name(authority.certificate.subject)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
        .add_extension(alternatives, critical=False)
        .add_extension(signer, critical=False)
    )
    return Identity(builder.sign(authority.key, hashes.SHA384()), key)


def fingerprint(subject: x509.Certificate | PublicKeyTypes | bytes) -> str:
    """SHA-256 of a certificate, a public key or raw bytes, in groups that people can read out."""
    if isinstance(subject, x509.Certificate):
        subject = subject.public_bytes(serialization.Encoding.DER)
    elif not isinstance(subject, bytes):
        subject = subject.public_bytes(
            serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
        )
    return hashlib.sha256(subject).digest().hex("-", 2)


def write_private(path: Path, content: bytes) -> None:
    """Create a file that only its owner can ever read. An existing file is never replaced."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise FedprivError(f"{path} already exists. Move it away to make a new one.") from None
    with os.fdopen(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(descriptor)


def save_key(key: PrivateKeyTypes, path: Path) -> None:
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    write_private(path, pem)


def load_key(path: Path) -> ec.EllipticCurvePrivateKey:
    key: ec.EllipticCurvePrivateKey = _load_key(path, ec.EllipticCurvePrivateKey)
    return key


def load_mask_key(path: Path) -> X25519PrivateKey:
    key: X25519PrivateKey = _load_key(path, X25519PrivateKey)
    return key


def _load_key(path: Path, kind: type) -> Any:
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), password=None)
    except (OSError, ValueError, TypeError, UnsupportedAlgorithm) as error:
        raise FedprivError(f"Cannot read {path} as a PEM key with no password: {error}") from None
    if not isinstance(key, kind):
        raise FedprivError(f"{path} is not the elliptic-curve key that fedpriv made. Restore it.")
    return key


def load_certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except (OSError, ValueError, x509.InvalidVersion) as error:
        raise FedprivError(f"Cannot read {path} as a PEM certificate: {error}") from None


def tls_context(
    *,
    server: bool,
    certificate: Path | None = None,
    key: Path | None = None,
    authority: Path | None = None,
) -> ssl.SSLContext:
    """TLS 1.3 that presents `certificate` and trusts `authority` alone, never the system's list.

    A server given an authority requires a certificate from its clients. The files may be the
    user's own, with any key type that OpenSSL takes.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    if certificate is not None:
        try:
            # With no password given, OpenSSL would wait for one at the terminal.
            context.load_cert_chain(certificate, key, password="")
        except OSError as error:
            raise FedprivError(
                f"Cannot use the certificate {certificate} with the key {key}: {error}. "
                "Both must be PEM files that belong together, the key with no password."
            ) from None
    if authority is not None:
        try:
            context.load_verify_locations(authority)
        except OSError as error:
            raise FedprivError(f"Cannot read {authority} as a PEM certificate: {error}") from None
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def _subject(name: str) -> x509.Name:
    # X.509 allows a common name 64 bytes; the alternative names are the ones that are checked.
    short = name.encode()[:64].decode(errors="ignore")
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, short)])


def _general_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        if not _HOST_NAME.fullmatch(name):
            raise FedprivError(
                f"{name!r} is neither a host name nor an IP address. Give it with no scheme "
                "or port, in ASCII, such as fl.example.org or 10.0.0.5."
            ) from None
        return x509.DNSName(name.lower())


def _builder(
    name: str, key: ec.EllipticCurvePublicKey, days: int, *, authority: bool
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    usage = x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=authority,
        crl_sign=authority,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(_subject(name))
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + datetime.timedelta(days=days))
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )
