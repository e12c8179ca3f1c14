"""The manual's table of other libraries' losses: each row's two sides agree."""

import re

import kornia
import monai.losses
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from setpoint import losses
from tests.test_docs import ROOT

PAGE = (ROOT / "docs/losses.md").read_text("utf-8")
ROWS = re.findall(r"^\| `((?:F|monai|kornia)\..*?)` \| `(.*?)` \|$", PAGE, re.MULTILINE)


def test_the_table_has_each_library():
    assert {theirs.split(".")[0] for theirs, _ in ROWS} == {"F", "monai", "kornia"}


@pytest.mark.parametrize(("theirs", "ours"), ROWS, ids=[theirs for theirs, _ in ROWS])
def test_a_row_has_the_same_value_and_gradient(theirs, ours):
    x = torch.rand(2, 3, 14, 15, requires_grad=True)
    labels = torch.randint(3, (2, 14, 15))
    labels[1] %= 2  # a sample that lacks a class
    names = {
        **{name: getattr(losses, name) for name in losses.__all__},
        **{"F": functional, "monai": monai.losses, "kornia": kornia.losses},
        **{"x": x, "y": torch.rand_like(x), "labels": labels, "C": 3, "w": torch.rand(3) + 0.5},
        "hot": (torch.rand_like(x) > 0.6).float(),
    }
    values = [eval(code, names) for code in (ours, theirs)]
    assert_close(*values, rtol=1e-4, atol=0)
    actual, expected = [torch.autograd.grad(value, x)[0] for value in values]
    assert (actual - expected).norm() < 1e-4 * expected.norm()
