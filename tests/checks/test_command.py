"""`setpoint check` and `setpoint compare`."""

import json
import shlex
import subprocess
import sys

import numpy as np
import pytest
import torch

from setpoint.cli import main

LOSSES = """\
import torch
from helper import SCALE

print("importing")


class Scaled(torch.nn.Module):
    def __init__(self, power=2):
        super().__init__()
        self.power = power

    def forward(self, pred, target):
        return SCALE * (pred - target).abs().pow(self.power).mean()


def rmse(pred, target):
    return (pred - target).square().mean().sqrt()


def leaky(pred, target, mask=None):
    return (pred - target).abs().mean()


def ranged(pred, target, *, data_range):
    return (pred - target).abs().mean() / data_range


def scaled(pred, target, scale: float):
    return scale * (pred - target).abs().mean()


def padded(pred, target, padding_mask):
    return torch.where(padding_mask, 0, pred - target).abs().mean()


def exits(pred, target):
    raise SystemExit(0)


def of_a_batch(batch):
    return sum(rmse(pred, batch["target"]) for pred in batch["preds"])


def frozen(pred, target):
    return (pred.detach() - target).abs().mean()


def tokens(scores, labels):
    return torch.nn.functional.cross_entropy(scores.transpose(1, 2), labels)
"""


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    (tmp_path / "my_losses.py").write_text(LOSSES)
    (tmp_path / "helper.py").write_text("SCALE = 2\n")
    (tmp_path / "broken.py").write_text("def (\n")
    for folder, marker in (("my_package", "__init__.py"), ("my_folder", "notes.txt")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / marker).touch()
        (tmp_path / folder / "parts.py").write_text("POWER = 2\n")
        (tmp_path / folder / "loss.py").write_text(
            "from .parts import POWER\n\nsquared = lambda p, t: ((p - t) ** POWER).mean()\n"
        )
    pred, target = torch.randn(4, 8, requires_grad=True), torch.randn(4, 8)
    torch.save((pred, target), tmp_path / "tuple.pt")
    torch.save({"target": target, "pred": pred}, tmp_path / "keywords.pt")
    torch.save({"target": target, "preds": [pred]}, tmp_path / "batch.pt")
    torch.save({"target": target, "pred": pred.detach()}, tmp_path / "detached.pt")
    torch.save({"files": ["a.png"], "target": target, "pred": pred}, tmp_path / "more.pt")
    torch.save((pred, target.numpy()), tmp_path / "array.pt")
    np.savez(tmp_path / "arrays.npz", target=target.numpy())
    (tmp_path / "cut.pt").write_bytes((tmp_path / "tuple.pt").read_bytes()[:500])
    torch.save((1.0, 2.0), tmp_path / "numbers.pt")
    torch.save((torch.nn.Identity(), target), tmp_path / "object.pt")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name == "helper" or name.startswith("my_")]:
        del sys.modules[name]


def status(arguments, command="check"):
    try:
        return main([command, *shlex.split(arguments)])
    except SystemExit as stop:
        return stop.code


@pytest.mark.parametrize(
    ("arguments", "expected", "text"),
    [
        ("my_losses.py:Scaled --shape 4,1,8,8", 0, "Scaled: ok"),
        ("my_losses:Scaled --shape 4,8 --init power=0.5", 1, "[nonfinite]"),
        ("my_losses.py:rmse --shape 4,8", 1, "my_losses.py:17"),
        ("my_losses.py:rmse --shape 4,8 --ignore nonfinite", 0, "ignored: nonfinite"),
        ("my_losses.py:leaky --shape 4,8", 1, "[mask-leak]"),
        ("my_losses.py:leaky --shape 4,8 --input mask=4,8:bool", 1, "[mask-leak]"),
        ("my_losses.py:Scaled --shape 8,1 --shape 8", 1, "[broadcast]"),
        ("my_losses.py:ranged --shape 4,8 --keyword data_range=255", 0, "ok"),
        ("my_losses.py:Scaled --inputs tuple.pt", 0, "Scaled: ok"),
        ("my_losses.py:rmse --inputs keywords.pt", 1, "[nonfinite]"),
        ("my_losses.py:frozen --inputs detached.pt", 1, "No gradient reaches `pred`"),
        ("my_losses.py:Scaled --shape 4,8 --ignore host-sync", 0, "Scaled: ok"),
        (f"my_losses.py:Scaled --shape 4,8 --seed {10**30}", 0, "Scaled: ok"),
        ("my_losses.py:Scaled --inputs more.pt", 0, "Scaled: ok"),
        ("my_losses.py:of_a_batch --inputs batch.pt", 1, "[nonfinite]"),
        ("my_losses.py:ranged --inputs tuple.pt --keyword data_range=2", 0, "ranged: ok"),
        ("my_package/loss.py:squared --shape 4,8", 0, "ok"),
        ("my_folder/loss.py:squared --shape 4,8", 0, "ok"),
        ("my_losses.py:exits --shape 4,8", 1, "raised SystemExit"),
        ("my_losses.py:padded --shape 4,8", 0, "(0 errors"),
        ("my_losses.py:tokens --input 2,12,5:normal --input 2,12:int64", 0, "tokens: ok"),
        ("torch.nn.functional:cosine_similarity --shape 8,5", 0, "(0 errors"),
        ("torch.nn:CrossEntropyLoss --input 8,5:normal --input 8:int64", 0, "ok"),
        ("torch.nn.functional:binary_cross_entropy --shape 8,5 --input 8,5:binary", 0, "(0 errors"),
    ],
)
def test_verdict(arguments, expected, text, capsys):
    assert status(arguments) == expected
    assert text in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ("my_losses.py --shape 4", "file.py:name"),
        ("absent.py:loss --shape 4", "cannot import absent.py"),
        ("broken.py:loss --shape 4", "SyntaxError"),
        ("my_losses.py:absent --shape 4", "has no 'absent'"),
        ("my_losses.py:SCALE --shape 4", "not a function"),
        ("my_losses.py:rmse", "--shape"),
        ("my_losses.py:rmse --shape 4,x1,-2", "not a shape"),
        ("my_losses.py:rmse --shape 4:float33", "not a torch dtype"),
        ("my_losses.py:rmse --shape 4 --ignore typo", "invalid choice"),
        ("my_losses.py:rmse --input 4", "missing a required argument: 'target'"),
        ("my_losses.py:rmse --inputs absent.pt", "cannot load absent.pt"),
        ("my_losses.py:rmse --inputs object.pt", "Save only tensors"),
        ("my_losses.py:rmse --inputs array.pt", "it holds a numpy"),
        ("my_losses.py:rmse --inputs arrays.npz", "not a whole file from `torch.save`"),
        ("my_losses.py:rmse --inputs cut.pt", "not a whole file from `torch.save`"),
        ("my_losses.py:rmse --inputs batch.pt", "a dict of pred, target"),
        ("my_losses.py:rmse --inputs numbers.pt", "no example tensors"),
        ("my_losses.py:rmse --inputs tuple.pt --shape 4", "either --inputs"),
        (f"my_losses.py:rmse --shape {10**30}", "at most"),
        (f"my_losses.py:rmse --shape 4:int64:{10**30}", "number of classes"),
        ("my_losses.py:ranged --shape 4", "--keyword"),
        ("my_losses.py:scaled --shape 4", "'scale'"),
        ("my_losses.py:rmse --shape 4:qint8", "cannot make"),
        ("my_losses.py:Scaled --shape 4 --init size=3", "--init"),
    ],
)
def test_bad_usage(arguments, text, capsys):
    assert status(arguments) == 2
    assert text in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "expected", "text"),
    [
        ("my_losses.py:leaky torch.nn:L1Loss --inputs tuple.pt", 0, "leaky against L1Loss: ok"),
        ("my_losses.py:leaky my_losses.py:leaky --inputs more.pt", 0, "no argument for ['files']"),
        ("my_losses.py:leaky torch.nn:L1Loss --inputs keywords.pt", 2, "keyword argument 'pred'"),
        ("my_losses.py:Scaled torch.nn:MSELoss --inputs tuple.pt", 1, "constant factor of 2"),
        ("my_losses.py:Scaled my_losses.py:leaky --shape 4,8 --init power=1", 1, "factor of 2"),
        ("my_losses.py:rmse my_losses.py:leaky --shape 4,8 --ignore differs", 0, "ignored"),
        ("my_losses.py:rmse my_losses.py:ranged --shape 4,8", 2, "the reference raises TypeError"),
        ("my_losses.py:rmse absent.py:loss --shape 4,8", 2, "setpoint compare: error: cannot"),
        ("my_losses.py:rmse --shape 4,8", 2, "reference"),
    ],
)
def test_compare(arguments, expected, text, capsys):
    assert status(arguments, "compare") == expected
    assert text in "".join(capsys.readouterr())


@pytest.mark.parametrize("package", ["", "my_model"])
def test_two_checkouts_each_import_their_own_modules(package, tmp_path, capsys):
    for checkout, scale in (("new", 3), ("old", 1)):
        (folder := tmp_path / checkout / package).mkdir(parents=True)
        (folder / "my_scale.py").write_text(f"SCALE = {scale}\n")
        (folder / "loss.py").write_text(
            f"from {'.' * bool(package)}my_scale import SCALE\n"
            "loss = lambda p, t: SCALE * (p - t).abs().mean()\n"
        )
        (folder / ("__init__.py" if package else "notes.txt")).touch()
    assert status(f"new/{package}/loss.py:loss old/{package}/loss.py:loss --shape 4,8", "compare")
    assert "constant factor of 3" in capsys.readouterr().out


def test_json_holds_nothing_that_the_file_prints(capsys):
    assert status("my_losses.py:rmse --shape 4,8 --json") == 1
    finding = json.loads(capsys.readouterr().out)["findings"][0]
    assert (finding["code"], finding["severity"], finding["line"]) == ("nonfinite", "error", 17)


def test_closed_pipe_leaves_the_verdict_and_no_traceback():
    command = [sys.executable, "-m", "setpoint", "check", "my_losses.py:rmse", "--shape", "4,8"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"importing\n", 1)
