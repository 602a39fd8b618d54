"""A party's key and certificate. Only the certificate ever leaves the party."""

import os
import re
from pathlib import Path

from fedpriv.deployment.certificates import issue, load_certificate, make_authority, save_key
from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import chosen
from fedpriv.runs.folder import write_whole
from fedpriv.vertical.job import PARTY_NAME, Job
from fedpriv.vertical.link import Credentials


def make_keys(name: str, folder: str | os.PathLike[str] = ".") -> Path:
    """Write NAME.key and NAME.pem, and return the path of the second, the certificate."""
    if not re.fullmatch(PARTY_NAME, name):
        raise FedprivError(f"{name!r} should be a name of letters, digits, - and _, such as bank.")
    certificate = Path(folder).expanduser() / f"{name}.pem"
    if certificate.exists():
        raise FedprivError(f"{certificate} already exists. Move it away to make a new one.")
    # The peer pins this certificate itself, so the authority's key need not be kept.
    identity = issue(make_authority(f"authority of {name}"), [name], server=True, client=True)
    try:
        save_key(identity.key, certificate.with_suffix(".key"))
    except OSError as error:
        raise FedprivError(f"Cannot write {error.filename}: {error.strerror}.") from None
    write_whole(certificate, identity.certificate_pem)
    return certificate


def credentials_of(job: Job, rank: int, key: str | os.PathLike[str] | None = None) -> Credentials:
    """A party's files, checked. The key lies beside the certificate unless it is named."""
    own, peer = job.parties[rank], job.parties[1 - rank]
    certificate, peer_certificate = Path(chosen(own.certificate)), Path(chosen(peer.certificate))
    key = Path(key).expanduser().absolute() if key else certificate.with_suffix(".key")
    for path, owner in ((certificate, own), (key, own), (peer_certificate, peer)):
        if not path.is_file():
            raise FedprivError(
                f"{path} is missing. {owner.name} makes its key and certificate with "
                f"`fedpriv vertical keys {owner.name}`, and sends the other party the certificate."
            )
    if load_certificate(certificate) == load_certificate(peer_certificate):
        raise FedprivError(f"{certificate} and {peer_certificate} are the same certificate.")
    credentials = Credentials(certificate, key, peer_certificate, peer.name)
    credentials.context(server=rank == 0)
    return credentials
