"""The two files that joining takes: a site's application, and the coordinator's answer."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal, Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from fedpriv.deployment.certificates import fingerprint
from fedpriv.deployment.ledger import NAME_PATTERN
from fedpriv.errors import FedprivError
from fedpriv.experiment.validation import similar_path
from fedpriv.runs.folder import write_whole

SiteName = Annotated[str, Field(pattern=NAME_PATTERN)]
MaskKey = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]

_LARGEST_FILE = 2**20


class Document(BaseModel):
    """A small JSON file, perhaps from another organisation."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1] = 1

    @classmethod
    def read(cls, path: Path) -> Self:
        kind = f"a fedpriv {cls.__name__.lower()} file"
        try:
            if path.stat().st_size > _LARGEST_FILE:
                raise FedprivError(f"{path} is over 1 MiB, so it is not {kind}.")
            return cls.model_validate_json(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            reason = f"{error.strerror}.{similar_path(path)}"
            raise FedprivError(f"Cannot read {path}: {reason}") from None
        except (UnicodeError, UnsupportedAlgorithm, x509.InvalidVersion) as error:
            raise FedprivError(f"Cannot read {path}: {error}") from None
        except ValidationError as error:
            raise FedprivError(f"{path} is not {kind}: {faults(error)}") from None

    def write(self, path: Path) -> Path:
        write_whole(path, self.model_dump_json(indent=1) + "\n")
        return path


class Application(Document):
    """A site's name and its two public keys: one to log in with, one for masks."""

    name: SiteName
    node_key: str
    mask_key: MaskKey

    @field_validator("node_key")
    @classmethod
    def _as_flower_sends_it(cls, pem: str) -> str:
        key = serialization.load_pem_public_key(pem.encode())
        if not (isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name == "secp384r1"):
            raise ValueError("must be an ECDSA P-384 key")
        return public_pem(key)

    @property
    def fingerprint(self) -> str:
        return fingerprint(f"{self.name} {self.mask_key} {self.node_key}".encode())


class Federation(Document):
    """Where the server is, who signs its certificate, and every member's key for masks."""

    address: str = Field(pattern=r"^https://[\w.:\[\]-]+:\d{1,5}$")
    authority: str
    members: dict[SiteName, MaskKey]

    @field_validator("authority")
    @classmethod
    def _certificates_alone(cls, pem: str) -> str:
        # Written out anew, so that a private key in the same PEM file never travels.
        certificates = x509.load_pem_x509_certificates(pem.encode())
        return b"".join(c.public_bytes(serialization.Encoding.PEM) for c in certificates).decode()

    @property
    def fingerprint(self) -> str:
        """The same at every site exactly when all were given the same keys and authority."""
        return fingerprint(repr((sorted(self.members.items()), self.authority)).encode())


@contextmanager
def new_folder(folder: Path) -> Iterator[None]:
    """Makes a folder for its owner alone, and empties it again if filling it fails."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FedprivError(f"{folder} is in use, and keys are never replaced. Name a new folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
    except OSError as error:
        raise FedprivError(f"Cannot make {folder}: {error.strerror}.") from None
    try:
        yield
    except BaseException:
        for made in folder.iterdir():
            shutil.rmtree(made) if made.is_dir() else made.unlink()
        raise


def public_pem(key: ec.EllipticCurvePublicKey) -> str:
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    return key.public_bytes(serialization.Encoding.PEM, form).decode()


def faults(error: ValidationError) -> str:
    return "; ".join(
        f"{printable('.'.join(map(str, fault['loc']))) or 'the file'}: {fault['msg']}"
        for fault in error.errors()[:3]
    )


def printable(text: str, limit: int = 300) -> str:
    """Text from the other side, made safe for a terminal and for one line of a log."""
    return "".join(letter if letter.isprintable() else " " for letter in text[:limit])
