"""Every loss of the corpus gets the verdict that it was written for."""

import functools
import statistics
import types

import pytest

from benchmarks.checks.corpus import FAULTY, SOUND
from setpoint.checks import check
from setpoint.checks._report import CODES


@functools.cache
def report_on(example, seed=0):
    report = example.check(seed)
    assert not [item for item in report.skipped if "itself failed" in item.reason], report
    return report


def by_name(example):
    return example.name


@pytest.mark.parametrize("example", FAULTY, ids=by_name)
def test_fault_is_found_in_the_users_file(example):
    report = report_on(example)
    counted = report.findings if example.is_note else report.errors + report.warnings
    found = [f for f in counted if f.code == example.code]
    assert found and (found[0].severity == "note") == example.is_note, report
    assert found[0].message.startswith("A near miss") == ("near_miss" in example.name), report
    assert example.name.startswith("torch_") or "corpus" in found[0].file, report
    assert example.code not in report.passed


@pytest.mark.parametrize("example", SOUND, ids=by_name)
def test_sound_loss_gets_no_error(example):
    assert report_on(example).ok, report_on(example)


def test_sound_losses_seldom_get_a_warning():
    assert statistics.mean(len(report_on(example).warnings) for example in SOUND) < 0.4


def test_verdicts_do_not_depend_on_the_draw():
    for example in [*FAULTY, *SOUND][::3]:
        assert report_on(example, seed=1).ok == report_on(example).ok, example.name


MISLEADING = ("padding_mask", "valid", "probs", "target", "weight", "labels", "mask")


def renamed(function, *, skip):
    """A copy of `function` whose parameters have other names, and the new name of each."""
    code = function.__code__
    own = code.co_varnames[skip : code.co_argcount + code.co_kwonlyargcount]
    new = {name: f"{MISLEADING[i % 7]}_{i}" for i, name in enumerate(own)}
    code = code.replace(
        co_varnames=tuple(new.get(name, name) for name in code.co_varnames),
        co_cellvars=tuple(new.get(name, name) for name in code.co_cellvars),
    )
    space, closure = function.__globals__, function.__closure__
    return types.FunctionType(code, space, None, function.__defaults__, closure), new


def test_renaming_parameters_changes_no_verdict():
    compared = 0
    for example in [*FAULTY, *SOUND]:
        loss, args, kwargs = example.build()
        if isinstance(loss, types.FunctionType):
            loss, new = renamed(loss, skip=0)
        elif hasattr(loss, "forward"):
            forward, new = renamed(type(loss).forward, skip=1)
            loss.__class__ = type("Renamed", (type(loss),), {"forward": forward})
        else:
            continue
        reports = report_on(example), check(loss, *args, **{new[k]: v for k, v in kwargs.items()})
        before, after = ([(f.code, f.severity, f.line) for f in r.findings] for r in reports)
        assert before == after, example.name
        compared += 1
    assert compared > 0.95 * len([*FAULTY, *SOUND])


def test_corpus_has_every_code():
    assert {example.code for example in FAULTY} == set(CODES)
