"""Setting up and joining, through the command line."""

import json
import re
import shutil
import stat
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from fedpriv.cli.main import app
from fedpriv.deployment.certificates import issue, make_authority
from fedpriv.deployment.coordinator import Coordinator
from fedpriv.deployment.ledger import Refusal
from fedpriv.deployment.policy import Policy
from fedpriv.deployment.site import Site
from fedpriv.errors import FedprivError
from tests.deployment.loopback import free_port
from tests.deployment.processes import made_up_rows, write_rows


def fedpriv(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False).output


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.csv", made_up_rows(20))
    return tmp_path


@pytest.fixture
def admitted(model):
    fedpriv(f"server init server --host 127.0.0.1 --listen 127.0.0.1 --port {free_port()}")
    for name in "ab":
        fedpriv(f"site init {name} --data rows.csv --labels cold,warm --model {model}")
    fedpriv("server admit server a/a.application.json b/b.application.json")


def join(name, options=""):
    said = fedpriv(f"site join {name} server/federation.json {options}")
    return re.search(r"federation's fingerprint: (\S+)", said)[1]


def test_joining_takes_one_small_file_each_way_and_no_secret_travels(admitted, here):
    assert join("a") == join("b")
    fingerprint = re.search(r"fingerprint (\S+)", fedpriv("site check a"))[1]
    assert f"a  {fingerprint}" in fedpriv("server sites server")
    for sent in (here / "a/a.application.json", here / "server/federation.json"):
        assert sent.stat().st_size < 2000
        assert "PRIVATE" not in sent.read_text()
    keys = [p for p in here.rglob("*") if p.is_file() and b"PRIVATE KEY" in p.read_bytes()]
    assert len(keys) == 6
    assert {stat.S_IMODE(key.stat().st_mode) for key in keys} == {0o600}


def test_a_new_sites_policy_is_strict(here):
    fedpriv("site init a --data rows.csv --labels cold,warm")
    policy = Site(here / "a").policy
    assert (policy.unit, policy.trust, len(policy.models)) == ("record", ["local"], 1)
    assert (policy.epsilon, policy.total_epsilon, policy.delta) == (3, 3, 1e-5)
    assert (policy.fewest_members, policy.colluders) == (3, 1)


def test_keys_are_pinned_only_by_the_fingerprint_and_a_swapped_key_loses_its_pin(admitted, here):
    fingerprint, site = join("b"), Site(here / "a")
    join("a")
    assert site.pins() == {}
    join("a", f"--fingerprint {fingerprint.upper()}")
    assert site.pins().keys() == {"a", "b"}
    file = here / "server/federation.json"
    federation = json.loads(file.read_text())
    file.write_text(json.dumps(federation | {"members": federation["members"] | {"b": "1" * 64}}))
    with pytest.raises(FedprivError, match="different files"):
        join("a", f"--fingerprint {fingerprint}")
    assert site.pins().keys() == {"a", "b"}
    join("a")
    assert site.pins().keys() == {"a"}
    with pytest.raises(FedprivError, match="this site's key"):
        join("b")


def test_faulty_rows_are_named_and_keep_a_site_from_joining(admitted, here):
    write_rows(here / "rows.csv", [*made_up_rows(3), ("text", "tepid")])
    for command in ("init c --data rows.csv --labels cold,warm", "join a server/federation.json"):
        with pytest.raises(FedprivError, match=r"rows\.csv, line 5"):
            fedpriv(f"site {command}")
    assert list((here / "c").iterdir()) == []
    assert not (here / "a/federation.json").exists()


@pytest.mark.parametrize("fault", ["pickle", "remote code"])
def test_a_model_that_would_run_code_keeps_a_site_from_joining(here, model, fault):
    folder = shutil.copytree(model, here / "model")
    if fault == "pickle":
        (folder / "model.safetensors").unlink()
        torch.save({}, folder / "pytorch_model.bin")
    else:
        (folder / "own.py").write_text(f"open({str(here / 'ran')!r}, 'w')")
        classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
        (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    fedpriv("site init a --data rows.csv --labels cold,warm --model model")
    with pytest.raises(FedprivError, match=r"Pickled|custom code"):
        fedpriv("site check a")
    assert not (here / "ran").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epsilon = 3.0", "epsilon = nan", "policy.epsilon"),
        ("total_epsilon = 3.0", "total_epsilon = inf", "policy.total_epsilon"),
        ("fewest_members", "fewest_member", "Did you mean policy.fewest_members"),
        ('unit = "record"', 'unit = "person"', "data.person"),
        ("[data]", "[data]\npublic = true", "public is not a setting of a site"),
        ('about the same people.\nname = "a"', '\nname = "fresh"', "lost or damaged"),
    ],
)
def test_a_faulty_policy_is_an_error_and_a_new_name_is_no_new_budget(
    admitted, here, old, new, message
):
    file = here / "a/site.toml"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(FedprivError, match=message):
        fedpriv("site record a")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("site init a --data rows.csv --labels cold,warm", "in use"),
        ("site init c --data rows.csv", "--labels"),
        ("site init c --data none.csv --labels cold,warm", "none.csv"),
        ("site init C/D_ --data rows.csv --labels cold,warm", "a-z"),
        ("site init c --data rows.csv --labels cold,warm --model ./absent", "absolute path"),
        ("site run a", "has not joined"),
        ("site join a b/b.application.json", "not a fedpriv federation file"),
        ("site record server", "not a site's folder"),
        ("server init server --host localhost", "in use"),
        ("server init other --host https://example.org:1", "no scheme or port"),
        ("server init other --host localhost --key rows.csv", "go together"),
        ("server admit server rows.csv", "not a fedpriv application file"),
        ("server remove server ../a", "Admitted: a, b"),
        ("server run server demo", "data.labels"),
        ("server run server demo --site c", "No site is named c"),
        ("server run server demo --patience nan", "--patience"),
        ("server run server demo --set data.labels=['x','y'] --wait 0", "a, b did not connect"),
        ("server resume server a", "No run began"),
    ],
)
def test_a_mistake_gets_a_message_that_names_it(admitted, command, message):
    with pytest.raises(FedprivError, match=re.escape(message)):
        fedpriv(command)


def test_a_site_does_not_use_a_key_that_others_can_read(admitted, here):
    (here / "a/mask.key").chmod(0o644)
    with pytest.raises(FedprivError, match="chmod 600"):
        fedpriv("site check a")


def test_no_application_takes_over_a_name_or_a_key(admitted, here):
    first, second = (json.loads((here / f"{n}/{n}.application.json").read_text()) for n in "ab")
    for forged, message in [
        (second | {"name": "a"}, "other keys"),
        (first | {"name": "c"}, "key of"),
    ]:
        (here / "forged.json").write_text(json.dumps(forged))
        with pytest.raises(FedprivError, match=message):
            fedpriv("server admit server forged.json")
    # As an editor on Windows saves it.
    text = "\ufeff" + json.dumps(first, indent=2).replace("\n", "\r\n")
    (here / "again.json").write_text(text, "utf-8")
    assert "Admitted sites: 2" in fedpriv("server admit server again.json")


def test_two_site_folders_share_the_ledger_that_they_name(here):
    for name in "ab":
        options = "--ledger patients --ledger-folder books"
        fedpriv(f"site init {name} --data rows.csv --labels cold,warm {options}")
    assert Site(here / "a").ledger.path == Site(here / "b").ledger.path


def test_the_users_own_certificate_is_checked_as_a_site_would(here):
    authority = make_authority("a hospital trust")
    authority.save(here / "ca.pem", here / "ca.key")
    issue(authority, ["fl.example.org"]).save(here / "own.pem", here / "own.key")
    make_authority("another").save(here / "other.pem", here / "other.key")
    (here / "both.pem").write_text((here / "ca.key").read_text() + (here / "ca.pem").read_text())
    init = "server init server --certificate own.pem --key own.key --host {} --authority {}"
    for wrong in (("elsewhere.example.org", "ca.pem"), ("fl.example.org", "other.pem")):
        with pytest.raises(FedprivError, match="Sites would refuse"):
            fedpriv(init.format(*wrong))
    fedpriv(init.format("fl.example.org", "both.pem"))
    assert Coordinator(here / "server").federation().authority == (here / "ca.pem").read_text()
    with pytest.raises(FedprivError, match="your own"):
        fedpriv("server renew server")


@pytest.mark.parametrize(
    ("listed", "asked", "allowed"),
    [
        ("org/model", "org/model", True),
        ("org/model", "model", True),
        ("/models/model", "org/model", True),
        ("org/model", "other/model", False),
        ("/models/model", "/models/model/../other", False),
        ("/models/model", "", False),
    ],
)
def test_a_jobs_model_stands_for_a_listed_one_or_for_none(listed, asked, allowed):
    policy = Policy(models=[listed])
    if allowed:
        assert policy.listed_model(asked) == listed
    else:
        with pytest.raises(Refusal):
            policy.listed_model(asked)


def test_setting_up_does_not_import_torch():
    script = """if True:
        import sys
        from fedpriv.cli.main import app
        for line in ("server init s --host localhost",
                     "site init a --data rows.csv --labels cold,warm",
                     "server admit s a/a.application.json",
                     "site record a"):
            app(line.split(), standalone_mode=False)
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
