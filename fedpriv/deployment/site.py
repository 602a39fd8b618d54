"""A site's folder: its settings and policy, its keys, whom it has joined, and what it has done."""

import datetime
import hashlib
import json
import re
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import tomli_w
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedpriv.data.corpus import Corpus
from fedpriv.data.federation import read_site
from fedpriv.deployment.certificates import load_key, load_mask_key, new_key, save_key
from fedpriv.deployment.federation import (
    Application,
    Document,
    Federation,
    MaskKey,
    SiteName,
    new_folder,
    printable,
    public_pem,
)
from fedpriv.deployment.ledger import Ledger, Refusal
from fedpriv.deployment.policy import SiteSettings
from fedpriv.errors import FedprivError
from fedpriv.experiment.validation import dotted_keys, read_toml, validated
from fedpriv.privacy.masking import Keyring

SETTINGS_FILE = "site.toml"
LOG_FILE = "site.log"
_NODE_KEY, _MASK_KEY = "node.key", "mask.key"
_FEDERATION, _PINS, _EVENTS = "federation.json", "pins.json", "events.jsonl"


class Pins(Document):
    """The mask keys that the operator has confirmed with the other sites."""

    keys: dict[SiteName, MaskKey]


class Event(Document):
    time: datetime.datetime
    event: str
    run: str
    detail: str


class Export(NamedTuple):
    """The data file as it was when read."""

    corpus: Corpus
    digest: str


class Site:
    def __init__(self, folder: Path) -> None:
        if not (folder / SETTINGS_FILE).is_file():
            raise FedprivError(
                f"{folder} is not a site's folder. Make one with `fedpriv site init`."
            )
        self.folder = folder
        self.settings = validated(SiteSettings, read_toml(folder / SETTINGS_FILE))
        self.name, self.policy = self.settings.name, self.settings.policy
        ledger = self.settings.ledger
        self.ledger = Ledger(folder / ledger.folder, ledger.name, apart=folder)
        self.data_path = folder / self.settings.data.source
        self.application_path = folder / f"{self.name}.application.json"

    @classmethod
    def create(cls, folder: Path, values: Mapping[str, Any]) -> Self:
        """Makes the keys and the ledger, once the settings and the rows have passed their check."""
        settings = validated(SiteSettings, values)
        with new_folder(folder):
            (folder / SETTINGS_FILE).write_text(_commented(settings), "utf-8")
            site = cls(folder)
            _ = site.checked_rows
            save_key(new_key(), folder / _NODE_KEY)
            save_key(X25519PrivateKey.generate(), folder / _MASK_KEY)
            Ledger.create(site.ledger.path.parent, site.ledger.name)
            site.application().write(site.application_path)
        return site

    @cached_property
    def checked_rows(self) -> Corpus:
        """For the operator, who is told of the first faulty row."""
        return self._rows(strict=True)

    def read_export(self, *, strict: bool) -> Export:
        corpus = self._rows(strict=strict)
        rows = [corpus.classes, corpus.texts, corpus.labels.tolist(), corpus.persons.tolist()]
        return Export(corpus, hashlib.sha256(json.dumps(rows).encode()).hexdigest())

    def node_key(self) -> ec.EllipticCurvePrivateKey:
        return load_key(self._private(_NODE_KEY))

    def mask_key(self) -> X25519PrivateKey:
        return load_mask_key(self._private(_MASK_KEY))

    def application(self) -> Application:
        node_key = public_pem(self.node_key().public_key())
        mask_key = self.mask_key().public_key().public_bytes_raw().hex()
        return validated(
            Application, {"name": self.name, "node_key": node_key, "mask_key": mask_key}
        )

    def federation(self) -> Federation:
        if not (self.folder / _FEDERATION).exists():
            raise FedprivError(
                f"{self.name} has not joined. Send {self.application_path} to the coordinator, "
                "and give the file that comes back to `fedpriv site join`."
            )
        return Federation.read(self.folder / _FEDERATION)

    def pins(self) -> dict[str, str]:
        return Pins.read(self.folder / _PINS).keys if (self.folder / _PINS).exists() else {}

    def join(self, federation: Federation, fingerprint: str | None) -> None:
        """Pins the members' keys only if `fingerprint`, as the other sites read it out, fits."""
        if federation.members.get(self.name) != self.application().mask_key:
            raise FedprivError(
                f"This federation file does not list {self.name} with this site's key. Ask the "
                f"coordinator to admit {self.application_path.name} and to send the new file."
            )
        if fingerprint is None:
            members = federation.members.items()
            pins = {name: key for name, key in self.pins().items() if (name, key) in members}
        elif _digits(fingerprint) == _digits(federation.fingerprint):
            pins = federation.members
        else:
            raise FedprivError(
                f"This file's fingerprint is {federation.fingerprint}, not the one given. Unless "
                "it was mistyped, the sites hold different files. Nothing was changed."
            )
        Pins(keys=pins).write(self.folder / _PINS)
        federation.write(self.folder / _FEDERATION)
        self.note("joined", f"{federation.address}; keys pinned: {', '.join(pins) or 'none'}")

    def keyring(self, names: Sequence[str]) -> Keyring:
        """For a job whose clients have these names. It holds pinned keys only."""
        pins = self.pins()
        if unknown := [name for name in names if name not in pins]:
            raise Refusal("keys", f"No key is pinned for {unknown}.")
        return Keyring(self.mask_key(), lambda client: bytes.fromhex(pins[names[client]]))

    def note(self, event: str, detail: str, run: str = "") -> None:
        """Adds a line to what `fedpriv site record` shows beside the ledger."""
        now = datetime.datetime.now(datetime.UTC).replace(microsecond=0)
        line = Event(time=now, event=event, run=run, detail=printable(detail, 1000))
        with (self.folder / _EVENTS).open("a", encoding="utf-8") as file:
            file.write(line.model_dump_json() + "\n")

    def events(self) -> list[Event]:
        path, events = self.folder / _EVENTS, []
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError):  # A power cut can leave a line unfinished.
                events.append(Event.model_validate_json(line))
        return events

    def _rows(self, *, strict: bool) -> Corpus:
        data = self.settings.data
        task = "causal-lm" if data.labels is None else "classification"
        return read_site(data, self.data_path, task, strict=strict)

    def _private(self, name: str) -> Path:
        path = self.folder / name
        if not path.is_file():
            raise FedprivError(f"{path} is missing. Restore it from a copy.")
        if path.stat().st_mode & 0o077:
            raise FedprivError(f"Other users may read {path}. Run `chmod 600` on it.")
        return path


def _digits(fingerprint: str) -> str:
    return re.sub(r"[\s:-]", "", fingerprint).lower()


def _commented(settings: SiteSettings) -> str:
    """The file that the operator edits: the whole policy is spelled out, each rule explained."""
    notes = dotted_keys(SiteSettings) | {"data.source": "Read anew for each run."}
    lines = [tomli_w.dumps({"format": settings.format, "name": settings.name})]
    for section in ("data", "policy", "ledger", "runtime"):
        given_only = section in ("data", "runtime")
        values = getattr(settings, section).model_dump(exclude_unset=given_only, exclude_none=True)
        lines += [f"[{section}]"] if values else []
        for key, value in values.items():
            lines += [f"# {line}" for line in textwrap.wrap(notes[f"{section}.{key}"], 98)]
            lines.append(tomli_w.dumps({key: value}))
    return "\n".join(lines)
