import math
import multiprocessing
import os
import shutil

import pytest

from fedpriv.deployment.ledger import Budget, Charge, Ledger, LedgerError, Refusal
from fedpriv.errors import FedprivError

BUDGET = Budget(6.0, 1e-4)


def charge(run="one", **changes):
    usual = {"job": "j", "export": "e", "model": "m", "unit": "record", "trust": "local"}
    return Charge(run=run, **{**usual, "epsilon": 3.0, "delta": 1e-5, **changes})


def ask(ledger, cost=None, attempt=1, request="r", budget=BUDGET, compute=None, stage="train"):
    compute = compute or (lambda: os.urandom(16))
    return ledger.answer(
        cost or charge(), budget, stage=stage, attempt=attempt, request=request, compute=compute
    )


def refused(*args, **kwargs):
    with pytest.raises(Refusal) as caught:
        ask(*args, **kwargs)
    return caught.value.rule


@pytest.fixture
def ledger(tmp_path):
    return Ledger.create(tmp_path, "notes")


def test_the_whole_run_is_on_disk_before_anything_is_computed(ledger, tmp_path):
    seen = []
    ask(ledger, compute=lambda: seen.append(Ledger(tmp_path, "notes").spent("record")) or b"")
    assert seen == [(3.0, 1e-5)]


def test_runs_add_up_until_the_budget_is_spent_and_resuming_is_free(ledger, tmp_path):
    ask(ledger, charge("one"))
    ask(ledger, charge("two", export="a newer export"))
    assert refused(ledger, charge("three", epsilon=0.01)) == "budget"
    ask(Ledger(tmp_path, "notes"), charge("one"), attempt=2)
    assert ledger.spent("record") == (6.0, 2e-5)


def test_delta_has_a_budget_too(ledger):
    assert refused(ledger, charge(epsilon=0.1, delta=2e-4)) == "budget"


def test_decimal_costs_fill_a_decimal_budget(ledger):
    for run in "abc":
        ask(ledger, charge(run, epsilon=0.1), budget=Budget(0.3, 3e-5))
    assert ledger.spent("record") == (0.3, 3e-5)


def test_checking_a_run_costs_nothing(ledger):
    ledger.check(charge(), BUDGET)
    assert ledger.entries() == []


def test_an_identical_request_gets_the_same_bytes_after_a_restart(ledger, tmp_path):
    assert ask(ledger) == ask(Ledger(tmp_path, "notes"))


def test_any_other_reuse_of_an_attempt_is_refused(ledger):
    reply = ask(ledger, attempt=2)
    assert refused(ledger, attempt=2, request="other weights") == "attempt"
    assert refused(ledger, attempt=1, request="earlier") == "attempt"
    ask(ledger, attempt=1, request="scores", stage="scores")
    assert ask(ledger, attempt=2) == reply


def test_a_lost_reply_is_not_drawn_again(ledger, tmp_path):
    ask(ledger, attempt=1, request="first")
    ask(ledger, attempt=2)
    (stored,) = tmp_path.glob("*.reply")
    stored.unlink()
    assert refused(ledger, attempt=2) == "attempt"


def test_work_that_never_left_may_be_redone(ledger):
    with pytest.raises(ZeroDivisionError):
        ask(ledger, compute=lambda: 1 / 0)
    assert ask(ledger, compute=lambda: b"again") == b"again"


def test_a_paid_run_id_buys_no_other_job_or_export(ledger):
    ask(ledger)
    assert refused(ledger, charge(job="more rounds"), attempt=2) == "job-changed"
    assert refused(ledger, charge(export="shuffled"), attempt=2) == "data-changed"


@pytest.mark.parametrize(
    ("first", "second"), [("none", "record"), ("record", "person"), ("person", "record")]
)
def test_a_run_for_one_unit_leaves_no_budget_for_another(ledger, first, second):
    cost = charge(unit=first, epsilon=math.inf if first == "none" else 1.0)
    ask(ledger, cost, budget=Budget(math.inf, 1))
    assert ledger.spent(second).epsilon == math.inf
    assert refused(ledger, charge("two", unit=second, epsilon=0.1)) == "budget"


def test_a_cost_that_is_not_a_number_is_no_charge():
    with pytest.raises(ValueError, match="epsilon"):
        charge(epsilon=math.nan)


@pytest.mark.parametrize(
    "harm",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-40]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"3.0", b"1.0")),
        lambda path: shutil.copy(Ledger.create(path.parent, "unused").path, path),
    ],
    ids=["deleted", "emptied", "cut short", "edited", "swapped"],
)
def test_a_lost_or_damaged_ledger_answers_nothing_and_is_not_started_anew(ledger, tmp_path, harm):
    ask(ledger)
    harm(ledger.path)
    with pytest.raises(LedgerError, match="Restore"):
        ask(ledger, charge("two"))
    with pytest.raises(LedgerError):
        Ledger.create(tmp_path, "notes")


def test_a_name_is_never_a_path(tmp_path):
    with pytest.raises(FedprivError, match="name"):
        Ledger(tmp_path, "../elsewhere")


def race(folder, worker, barrier, results):
    ledger, replies = Ledger(folder, "notes"), []

    def after_all_began():
        barrier.wait(30)
        return os.urandom(16)

    shared = ask(ledger, charge("shared", epsilon=1.0, delta=0), compute=after_all_began)
    for number in range(10):
        try:
            replies.append(ask(ledger, charge(f"{worker}-{number}", epsilon=0.25, delta=0)))
        except Refusal:
            break
    results.put((shared, len(replies)))


def test_processes_that_share_a_ledger_neither_overspend_nor_answer_twice(ledger, tmp_path):
    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(4), context.Queue()
    racers = [context.Process(target=race, args=(tmp_path, n, barrier, results)) for n in range(4)]
    for racer in racers:
        racer.start()
    shared, granted = zip(*(results.get(timeout=60) for _ in racers), strict=True)
    for racer in racers:
        racer.join()
    assert len(set(shared)) == 1
    assert sum(granted) == 20
    assert ledger.spent("record").epsilon == 6.0


def test_a_ledger_restored_from_an_older_backup_forgets_no_charge_and_no_attempt(tmp_path):
    books, backup = tmp_path / "ledgers", tmp_path / "backup"
    Ledger.create(books, "notes")
    ask(Ledger(books, "notes", apart=tmp_path))
    shutil.copytree(books, backup)
    ask(Ledger(books, "notes", apart=tmp_path), attempt=2)
    ask(Ledger(books, "notes", apart=tmp_path), charge("two"))
    shutil.rmtree(books)
    backup.rename(books)
    restored = Ledger(books, "notes", apart=tmp_path)
    assert refused(restored, charge("three")) == "budget"
    assert refused(restored, attempt=2, request="other weights") == "attempt"
    ask(restored, attempt=3)
    assert Ledger(books, "notes").spent("record") == (6.0, 2e-5)
