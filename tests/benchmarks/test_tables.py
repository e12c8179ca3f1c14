"""The steering benchmark's summary, where methods have results on only some tasks."""

from benchmarks.steering import DEVELOPMENT, TASKS, Verdict, results
from benchmarks.steering.results import Outcome, save_outcomes
from benchmarks.steering.tables import summary_table

LANDED, MISSED = Verdict(0.0, 0.0), Verdict(1.0, 0.0)


def test_a_method_is_compared_with_setpoint_on_the_tasks_that_it_ran(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "RESULTS", tmp_path)
    a, b, c = (task.name for task in DEVELOPMENT[:3])
    ours = [Outcome(a, 0, 1.0, LANDED, warned=True, met=True)]
    ours += [Outcome(b, 0, 1.0, MISSED, warned=True, met=True)]
    save_outcomes("setpoint", ours)
    save_outcomes("cooper", [Outcome(b, 0, 1.0, LANDED)])
    save_outcomes("mdmm", [Outcome(b, 0, 1.0, LANDED), Outcome(c, 0, 1.0, MISSED)])
    lines = summary_table().splitlines()
    cooper, mdmm = (line.split(" | ") for line in lines[3:5])
    assert (cooper[1], cooper[2], cooper[5]) == (f"1 of {len(TASKS)}", "100% (1/1)", "0% (0/1)")
    assert (mdmm[1], mdmm[2], mdmm[5]) == (f"2 of {len(TASKS)}", "50% (1/2)", "")
    assert "met in 1 of 2 runs. Of the 1 runs that landed, 1 had been called" in lines[-1]
