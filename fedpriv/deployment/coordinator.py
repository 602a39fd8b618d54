"""A coordinator's folder: its address, its certificates, and the sites that it has admitted."""

import ssl
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

import tomli_w
from pydantic import Field

from fedpriv.deployment.certificates import Identity, issue, make_authority, tls_context
from fedpriv.deployment.federation import Application, Federation, new_folder
from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import Name, Section
from fedpriv.experiment.validation import read_toml, validated
from fedpriv.runs.folder import staged

DEFAULT_PORT = 9443
SETTINGS_FILE = "server.toml"
FEDERATION_FILE = "federation.json"


class Certificates(NamedTuple):
    """PEM files: the server's chain, its key, and the authority that sites are to trust."""

    certificate: Path
    key: Path
    authority: Path


_MADE_HERE = Certificates(Path("server.pem"), Path("server.key"), Path("authority.pem"))


class ServerSettings(Section):
    format: Literal[1] = 1
    host: Annotated[str, Field(pattern=r"^([A-Za-z0-9][\w.-]*|[0-9a-fA-F]*(:[0-9a-fA-F.]*){2,})$")]
    """the name or IP address by which sites reach this machine, with no scheme or port."""
    port: Annotated[int, Field(ge=1, le=65535)] = DEFAULT_PORT
    listen: str = ""
    """The address to listen on; every interface if empty."""
    certificate: Name = str(_MADE_HERE.certificate)
    key: Name = str(_MADE_HERE.key)
    authority: Name = str(_MADE_HERE.authority)


class Coordinator:
    def __init__(self, folder: Path) -> None:
        if not (folder / SETTINGS_FILE).is_file():
            raise FedprivError(
                f"{folder} is not a coordinator's folder. Make one with `fedpriv server init`."
            )
        self.folder = folder
        self.settings = validated(ServerSettings, read_toml(folder / SETTINGS_FILE))
        self._sites = folder / "sites"

    @classmethod
    def create(
        cls,
        folder: Path,
        host: str,
        port: int = DEFAULT_PORT,
        listen: str = "",
        own: Certificates | None = None,
    ) -> Self:
        """Without `own` certificates, an authority is made for this federation alone."""
        files = {name: str(path.absolute()) for name, path in own._asdict().items()} if own else {}
        settings = validated(ServerSettings, {"host": host, "port": port, "listen": listen} | files)
        with new_folder(folder):
            (folder / "sites").mkdir()
            (folder / SETTINGS_FILE).write_text(tomli_w.dumps(settings.model_dump()), "utf-8")
            if own is None:
                authority = make_authority("fedpriv federation")
                authority.save(folder / _MADE_HERE.authority, folder / "authority.key")
                cls(folder).renew()
            cls(folder).tls()
        return cls(folder)

    def renew(self) -> None:
        """A new certificate for the host in server.toml. Sites trust the authority, as before."""
        if not (self.folder / "authority.key").exists():
            raise FedprivError(
                f"{self.settings.certificate} is your own certificate. Renew it with its issuer; "
                "it is read anew at each run."
            )
        authority = Identity.load(self.folder / _MADE_HERE.authority, self.folder / "authority.key")
        with (
            staged(self.folder / _MADE_HERE.certificate) as certificate,
            staged(self.folder / _MADE_HERE.key) as key,
        ):
            issue(authority, [self.settings.host]).save(certificate, key)

    def tls(self) -> ssl.SSLContext:
        """The server's context, once a handshake in memory shows that sites will accept it."""
        settings = self.settings
        certificate, key = self.folder / settings.certificate, self.folder / settings.key
        context = tls_context(server=True, certificate=certificate, key=key)
        trusting = tls_context(server=False, authority=self.folder / settings.authority)
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        site = trusting.wrap_bio(down, up, server_hostname=settings.host)
        try:
            for end in (site, context.wrap_bio(up, down, server_side=True)) * 3:
                with suppress(ssl.SSLWantReadError):
                    end.do_handshake()
        except ssl.SSLCertVerificationError as error:
            raise FedprivError(
                f"Sites would refuse {settings.certificate} for {settings.host}: "
                f"{error.verify_message.rstrip('.')}. Replace it, or, if fedpriv made it, run "
                "`fedpriv server renew`."
            ) from None
        return context

    def sites(self) -> dict[str, Application]:
        sites = {}
        for path in sorted(self._sites.glob("*.json")):
            try:
                sites[path.stem] = Application.read(path)
            except FedprivError:
                if path.exists():  # or else it was removed just now
                    raise
        return sites

    def node_keys(self) -> dict[str, bytes]:
        return {name: site.node_key.encode() for name, site in self.sites().items()}

    def admit(self, applications: list[Application]) -> None:
        """Admits all, or none."""
        sites = self.sites()
        for new in applications:
            if sites.setdefault(new.name, new) != new:
                raise FedprivError(
                    f"A site named {new.name} is admitted already, with other keys. If this one "
                    "takes its place, run `fedpriv server remove` first."
                )
            for old in sites.values():
                if old != new and (old.node_key == new.node_key or old.mask_key == new.mask_key):
                    raise FedprivError(f"{new.name} has a key of {old.name}. Each needs its own.")
        for new in applications:
            new.write(self._sites / f"{new.name}.json")

    def remove(self, name: str) -> None:
        if name not in (sites := self.sites()):
            raise FedprivError(f"No site is named {name}. Admitted: {', '.join(sites) or 'none'}.")
        (self._sites / f"{name}.json").unlink()

    def federation(self) -> Federation:
        host = f"[{self.settings.host}]" if ":" in self.settings.host else self.settings.host
        return Federation(
            address=f"https://{host}:{self.settings.port}",
            authority=(self.folder / self.settings.authority).read_text("utf-8"),
            members={name: site.mask_key for name, site in self.sites().items()},
        )

    def publish(self) -> Path:
        """Writes the file that every site joins with."""
        return self.federation().write(self.folder / FEDERATION_FILE)
