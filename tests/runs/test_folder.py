import os
import shlex

import numpy as np
import pytest
from safetensors.numpy import save_file

import fedpriv
from fedpriv.runs.folder import check_unused, staged
from fedpriv.runs.progress import Progress


@pytest.mark.parametrize("umask", [0o022, 0o077])
def test_weights_follow_the_umask_and_a_secret_share_does_not(tmp_path, umask):
    names = ["model.safetensors", "adapter/adapter_model.safetensors", "model.share.safetensors"]
    before = os.umask(umask)
    try:
        with staged(tmp_path / "model") as draft:
            (draft / "adapter").mkdir(parents=True)
            for name in names:
                save_file({"w": np.zeros(1)}, draft / name)
    finally:
        os.umask(before)
    modes = [(tmp_path / "model" / name).stat().st_mode & 0o777 for name in names]
    assert modes == [0o666 & ~umask, 0o666 & ~umask, 0o600]


def test_a_default_folder_that_cannot_be_made_is_refused_beforehand(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check_unused(None)
    assert not list(tmp_path.iterdir())
    (tmp_path / "runs").touch()
    with pytest.raises(fedpriv.FedprivError, match="Cannot write in runs"):
        check_unused(None)


@pytest.mark.parametrize("use", [fedpriv.resume, fedpriv.Result.load, fedpriv.TrainedModel])
@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("runs/frist", "Did you mean .*runs/first"),
        ("runs", "folder of runs.*runs/first"),
        ("runs/first/result.json", "is a file"),
    ],
)
def test_what_is_not_a_run_is_named_for_what_it_is(tmp_path, use, name, said):
    (tmp_path / "runs/first").mkdir(parents=True)
    (tmp_path / "runs/first/result.json").touch()
    with pytest.raises(fedpriv.FedprivError, match=said):
        use(tmp_path / name)


def test_ctrl_c_prints_the_command_that_goes_on(small, tmp_path, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    folder = tmp_path / "my run"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Progress, "round", interrupt)
        fedpriv.run("demo", small, out=folder)
    printed = capsys.readouterr().err.splitlines()[-1].rpartition(": ")[2]
    assert shlex.split(printed) == ["fedpriv", "resume", str(folder)]
    with pytest.raises(fedpriv.FedprivError, match="Go on with `fedpriv resume"):
        fedpriv.TrainedModel(folder)
    result = fedpriv.resume(folder, quiet=True)
    assert fedpriv.Comparison([folder]).table() == fedpriv.Comparison([result]).table()
