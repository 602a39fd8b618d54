import contextlib
import ssl

import pytest
from cryptography.hazmat.primitives import hashes

from fedpriv.deployment import certificates
from fedpriv.deployment.certificates import Identity, issue, make_authority, tls_context
from fedpriv.errors import FedprivError

AUTHORITY = make_authority("ours")


def context(folder, identity, *, server):
    folder.mkdir()
    identity.save(folder / "own.pem", folder / "own.key")
    (folder / "authority.pem").write_bytes(AUTHORITY.certificate_pem)
    made = tls_context(
        server=server,
        certificate=folder / "own.pem",
        key=folder / "own.key",
        authority=folder / "authority.pem",
    )
    made.verify_flags |= ssl.VERIFY_X509_STRICT
    return made


def handshake(folder, server, client, name):
    """Let OpenSSL judge both certificates, in memory. Returns the client's, as seen."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = [
        context(folder / "c", client, server=False).wrap_bio(down, up, server_hostname=name),
        context(folder / "s", server, server=True).wrap_bio(up, down, server_side=True),
    ]
    for end in ends * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return ends[1].getpeercert()


@pytest.mark.parametrize("name", ["fl.example.org", "10.0.0.5", "::1"])
def test_openssl_accepts_each_name_and_address(tmp_path, name):
    server = issue(AUTHORITY, ["FL.example.org", "10.0.0.5", "::1"])
    client = issue(AUTHORITY, ["bank"], server=False, client=True)
    assert handshake(tmp_path, server, client, name)["subjectAltName"] == (("DNS", "bank"),)


@pytest.mark.parametrize(
    ("server", "client"),
    [
        (issue(AUTHORITY, ["other"]), issue(AUTHORITY, ["c"], client=True)),
        (issue(make_authority("theirs"), ["s"]), issue(AUTHORITY, ["c"], client=True)),
        (issue(AUTHORITY, ["s"]), issue(make_authority("ours"), ["c"], client=True)),
        (issue(AUTHORITY, ["s"]), issue(AUTHORITY, ["c"])),
        (issue(AUTHORITY, ["s"], days=0), issue(AUTHORITY, ["c"], client=True)),
    ],
    ids=["name", "server's authority", "client's authority", "purpose", "expired"],
)
def test_a_wrong_certificate_is_refused(tmp_path, server, client):
    with pytest.raises(ssl.SSLCertVerificationError):
        handshake(tmp_path, server, client, "s")


def test_a_key_is_private_and_never_replaced(tmp_path):
    paths = tmp_path / "a.pem", tmp_path / "a.key"
    AUTHORITY.save(*paths)
    assert paths[1].stat().st_mode & 0o777 == 0o600
    with pytest.raises(FedprivError, match="already exists"):
        make_authority("new").save(*paths)
    assert Identity.load(*paths).certificate == AUTHORITY.certificate


def test_files_that_do_not_belong_together_are_named(tmp_path):
    AUTHORITY.save(tmp_path / "a.pem", tmp_path / "a.key")
    make_authority("b").save(tmp_path / "b.pem", tmp_path / "b.key")
    with pytest.raises(FedprivError, match="is not the key"):
        Identity.load(tmp_path / "a.pem", tmp_path / "b.key")
    with pytest.raises(FedprivError, match="belong together"):
        tls_context(server=True, certificate=tmp_path / "a.pem", key=tmp_path / "b.key")
    with pytest.raises(FedprivError, match="as a PEM certificate"):
        tls_context(server=False, authority=tmp_path / "a.key")


@pytest.mark.parametrize("name", ["https://a.org", "a.org:443", "", "bücher.de", "a b"])
def test_a_name_that_is_no_host_is_refused(name):
    with pytest.raises(FedprivError, match="neither a host name"):
        issue(AUTHORITY, [name])


def test_a_fingerprint_is_the_usual_sha256():
    expected = AUTHORITY.certificate.fingerprint(hashes.SHA256()).hex()
    assert certificates.fingerprint(AUTHORITY.certificate).replace("-", "") == expected
