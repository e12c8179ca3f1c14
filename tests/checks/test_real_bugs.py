"""Each real bug shows without the checker, its fix removes it, and the count is fair."""

import hashlib
from types import SimpleNamespace

import pytest
import torch

from benchmarks.checks.real import development, set_aside
from benchmarks.checks.real.__main__ import Result
from benchmarks.checks.real._triggers import nonfinite_on, unchanged
from setpoint import check
from setpoint.checks._report import CODES, RETIRED_CODES

BUGS = development.BUGS + set_aside.BUGS

# Some of the losses broadcast, or transform without a window, as their projects did.
pytestmark = pytest.mark.filterwarnings("ignore:Using a target size", "ignore:A window was not")


def digest(bug):
    return hashlib.sha256(bug.link.encode()).hexdigest()


def name(bug):
    """A list of tests should not give away what is set aside."""
    return digest(bug)[:8] if bug in set_aside.BUGS else bug.build.__name__


@pytest.mark.parametrize("bug", BUGS, ids=name)
def test_bug_shows_until_it_is_fixed(bug):
    assert bug.call(bug.trigger, fixed=False)
    assert not bug.call(bug.trigger, fixed=True)


@pytest.mark.parametrize("bug", BUGS, ids=name)
def test_fixed_version_is_finite_on_its_batch(bug):
    assert not bug.call(nonfinite_on(unchanged), fixed=True)


@pytest.mark.parametrize("bug", [bug for bug in BUGS if bug.still_nonfinite_on], ids=name)
def test_fault_that_excuses_an_error_is_real(bug):
    assert bug.call(nonfinite_on(bug.still_nonfinite_on), fixed=True)


@pytest.mark.parametrize("bug", [bug for bug in BUGS if bug.still_mutates], ids=name)
def test_mutation_that_excuses_an_error_is_real(bug):
    def mutates(loss, *batch):
        before = [tensor.clone() for tensor in batch]
        loss(*batch)
        return not all(map(torch.equal, before, batch))

    assert bug.call(mutates, fixed=True)


def test_labels_are_codes_of_the_checker():
    assert {code for bug in BUGS for code in bug.codes} <= {*CODES, *RETIRED_CODES}


def test_no_link_is_counted_twice():
    assert len({bug.link for bug in BUGS}) == len(BUGS) >= 30


def test_at_least_a_third_is_set_aside():
    assert 3 * len(set_aside.BUGS) >= len(BUGS)


def test_finding_counts_only_if_it_has_the_code_and_the_fix_removes_it():
    def root(pred, target):
        return (pred - target).square().mean().sqrt()

    torch.manual_seed(0)
    batch = torch.randn(4, 8), torch.randn(4, 8)
    faulty, sound = check(root, *batch), check(torch.nn.functional.mse_loss, *batch)
    assert Result(SimpleNamespace(codes=["nonfinite"]), faulty, sound).severity == "error"
    assert Result(SimpleNamespace(codes=["nonfinite"]), faulty, faulty).severity is None
    assert Result(SimpleNamespace(codes=["mutation"]), faulty, sound).severity is None
