"""Every loss of the corpus gets the verdict that it was written for."""

import functools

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
    found = [f for f in report.errors + report.warnings if f.code == example.code]
    assert found, report
    assert found[0].message.startswith("A near miss") == ("near_miss" in example.name), report
    assert example.name.startswith("torch_") or "corpus" in found[0].file, report
    assert example.code not in report.passed


@pytest.mark.parametrize("example", SOUND, ids=by_name)
def test_sound_loss_gets_no_error(example):
    assert report_on(example).ok, report_on(example)


def test_sound_losses_seldom_get_a_warning():
    codes = [finding.code for example in SOUND for finding in report_on(example).warnings]
    assert len(codes) < 0.6 * len(SOUND)
    assert len(codes) - codes.count("broadcast") < 0.4 * len(SOUND)


def test_verdicts_do_not_depend_on_the_draw():
    for example in [*FAULTY, *SOUND][::3]:
        assert report_on(example, seed=1).ok == report_on(example).ok, example.name


def test_corpus_has_every_code():
    assert {example.code for example in FAULTY} == set(CODES)
