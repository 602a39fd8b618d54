import re
from pathlib import Path

import numpy as np
import torch


def test_the_examples_in_the_docs_run_and_learn(capsys, repeatable_secrets):
    page = (Path(__file__).parents[2] / "docs" / "engine.md").read_text(encoding="utf-8")
    loop, client, rule = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        exec(loop + client, names)
    assert re.fullmatch(r"ε = 1\.\d\d\n", capsys.readouterr().out)
    assert (names["model"](names["x"]).argmax(1) == names["y"]).float().mean() > 0.8
    sent = [value.numpy().copy() for value in names["model"].state_dict().values()]
    received, rows, _ = names["PrivateClient"]().fit(sent, {})
    assert rows == 2000
    assert not any(np.array_equal(*pair) for pair in zip(sent, received, strict=True))
    exec(rule, names)
