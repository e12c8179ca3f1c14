"""Every loss of the corpus gets the verdict that it was written for."""

import functools
import statistics

import pytest

from benchmarks.checks.corpus import FAULTY, SOUND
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
    # A missing shape check does no harm on the given inputs, so it is a note.
    counted = report.findings if "near_miss" in example.name else report.errors + report.warnings
    found = [f for f in counted if f.code == example.code]
    assert found, report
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


def test_corpus_has_every_code():
    assert {example.code for example in FAULTY} == set(CODES)
