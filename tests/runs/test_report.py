import csv
import dataclasses
import statistics

import pytest
from typer.testing import CliRunner

from fedpriv.cli.reports import app
from fedpriv.errors import FedprivError
from fedpriv.privacy.statement import shown_epsilon
from fedpriv.runs.card import read_inputs
from fedpriv.runs.comparison import Comparison
from fedpriv.runs.report import report_page, write_report
from tests.runs.examples import example_grid, example_result


def titles(figure):
    return [axes.get_title(loc="left") for axes in figure.axes]


def test_a_result_plots_what_its_history_holds(tmp_path):
    study = example_result(tmp_path / "study")
    assert titles(study.plot()) == ["Score", "Loss", "ε spent", "Clip norm"]
    spent = study.plot().axes[2].lines[0]
    assert list(spent.get_ydata()) == [entry["epsilon"] for entry in study.history]
    private = example_result(tmp_path / "private", study=False)
    assert titles(private.plot()) == ["ε spent", "Clip norm"]
    assert private.plot()._repr_png_().startswith(b"\x89PNG")


def test_a_result_shows_its_scores_and_statement_in_a_notebook(tmp_path):
    shown = example_result(tmp_path / "run", accuracy=0.8125)._repr_html_()
    assert "0.812" in shown and "&lt;u&gt;tickets" in shown and "A study, not protected" in shown


def test_a_run_with_no_scores_or_history_still_has_a_report(tmp_path):
    empty = {"metrics": {}, "history": [], "details": {}, "settings": {}}
    bare = dataclasses.replace(example_result(tmp_path / "run", epsilon=None), **empty)
    assert "no scores" in report_page(bare) and "No differential privacy" in report_page(bare)


@pytest.mark.parametrize(
    ("epsilon", "shown"),
    [(3.0, "3"), (2.9991, "3"), (3.001, "3.01"), (0.05001, "0.0501"), (0, "0")],
)
def test_epsilon_is_never_shown_smaller_than_it_is(epsilon, shown):
    assert shown_epsilon(epsilon) == shown


def test_the_model_card_has_the_statement_and_no_trace_of_the_source(tmp_path):
    chosen = {"data.source": "ward-7.csv", "data.text": ["title", "body"], "data.max_length": 32}
    result = example_result(tmp_path / "run", study=False, chosen=chosen)
    result.model.mkdir()
    write_report(result)
    card = (result.model / "README.md").read_text("utf-8")
    assert "ε = 3, δ = 1e-05 for each record" in card
    assert r"Each row of \<u\>tickets\</u\> is protected." in card and "<b>" not in card
    assert not any("ward-7" in path.read_text("utf-8") for path in result.model.iterdir())
    assert read_inputs(result.model) == {"data.text": ["title", "body"], "data.max_length": 32}


def test_seeds_are_grouped_and_each_trust_has_its_own_curve(tmp_path):
    comparison = Comparison(example_grid(tmp_path))
    assert comparison.differing == ["privacy.epsilon", "privacy.trust", "training.learning_rate"]
    row = comparison.table()[1]
    assert (row["trust"], row["epsilon"], row["runs"]) == ("central", 8.0, 2)
    spread = statistics.stdev([0.83, 0.85])
    assert (row["accuracy"], row["accuracy_sd"]) == pytest.approx((0.84, spread))
    figure = comparison.plot()
    names = [text.get_text() for text in figure.legends[0].get_texts()]
    assert names == ["record, central (study)", "record, local (study)", "no privacy"]
    local = figure.axes[0].containers[1].lines[0]
    assert local.get_xydata().ravel().tolist() == pytest.approx([1, 0.72, 8, 0.79])


def test_runs_that_differ_in_a_chosen_setting_are_not_taken_for_seeds(tmp_path):
    choices = [{}, {"data.train_rows": 10}, {"data.train_rows": 10, "runtime.workers": 2}]
    runs = [example_result(tmp_path / str(i), chosen=chosen) for i, chosen in enumerate(choices)]
    groups = Comparison([*runs, runs[0]]).groups
    assert [(group.curve, len(group.results)) for group in groups] == [
        ("record, local (study)", 1),
        ("record, local (study), data.train_rows = 10", 2),
    ]


def test_a_lone_noised_score_is_drawn_with_its_interval(tmp_path):
    result = example_result(tmp_path / "run", study=False)
    low, high = result.details["scores"]["intervals"]["accuracy"]
    (band,) = Comparison([result]).plot().axes[0].collections
    assert band.get_segments()[0].tolist() == [[3, low], [3, high]]
    assert f"{low:.3f} to {high:.3f}" in Comparison([result])._repr_html_()


def test_runs_with_no_epsilon_at_all_are_compared_as_levels(tmp_path):
    runs = [
        example_result(tmp_path / tune, accuracy=score, epsilon=None, chosen={"model.tune": tune})
        for tune, score in (("full", 0.9), ("head", 0.8))
    ]
    Comparison(runs).save(tmp_path / "all.html")
    assert [line.get_ydata()[0] for line in Comparison(runs).plot().axes[0].lines] == [0.9, 0.8]


def test_a_comparison_says_what_private_runs_cost_together(tmp_path):
    plain, *private = example_grid(tmp_path / "real", study=False)
    assert "together they cost ε = 36, δ = 8e-05" in Comparison(private).cost
    assert "no ε covers them" in Comparison([plain, *private]).cost
    assert Comparison(example_grid(tmp_path / "studies")).cost == ""


def test_the_command_compares_a_folder_of_runs_and_its_csv_holds_no_formula(tmp_path):
    for name, value in (("a", "=1+1"), ("b", "plain")):
        example_result(tmp_path / "runs" / name, chosen={"data.label": value})
    command = ["report", str(tmp_path / "runs"), "--out", str(tmp_path / "all.html")]
    for _ in range(2):
        assert CliRunner().invoke(app, command).exit_code == 0
    with (tmp_path / "all.csv").open(newline="") as file:
        assert [row["data.label"] for row in csv.DictReader(file)] == ["'=1+1", "plain"]


def test_a_comparison_replaces_no_file_of_the_users(tmp_path):
    (tmp_path / "tickets.csv").write_text("text,label\n")
    with pytest.raises(FedprivError, match="did not write it"):
        Comparison(example_grid(tmp_path / "runs")).save(tmp_path / "tickets.html")
    assert (tmp_path / "tickets.csv").read_text() == "text,label\n"
    with pytest.raises(FedprivError, match="no 'bleu' to compare"):
        Comparison([example_result(tmp_path / "one")], "bleu")
