import contextlib
import os
import re
import subprocess
import sys

import pytest
import torch
from matplotlib.image import imread

import setpoint as sp
from setpoint.cli import _demo_problem as problem
from setpoint.cli import main


@pytest.mark.slow
def test_the_demo_lands_and_beats_the_baselines(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["demo"]) == 0
    out, err = capsys.readouterr()

    for name, target in [("lidar", 0.04), ("stereo", 0.016)]:
        (value,) = re.findall(rf"{name} reached its target of {target}: .* has (\S+)", out)
        assert float(value) == pytest.approx(target, rel=0.05)
        assert re.search(rf"{name} \S+ target {target} weight \S+", err)
    nearest, filtered, result, samples = map(float, re.findall(r"([\d.]+)% +[\d.]+ m", out))
    assert result < 0.5 * min(samples, nearest)
    assert result < 0.9 * filtered

    folder = tmp_path / "setpoint-demo"
    assert str(folder.resolve()) in out
    for name in ["depth.png", "steering.png"]:
        assert imread(folder / name).std() > 0.05


@pytest.mark.parametrize(
    ("lidar", "stereo"), [(0.02, 0.012), pytest.param(0.06, 0.02, marks=pytest.mark.slow)]
)
def test_other_targets_land(lidar, stereo):
    scene = problem.load_scene(stride=4)
    model = problem.DepthPyramid(scene)
    list(problem.train(model, scene, problem.make_objective(lidar, stereo)))
    depth = model().detach()
    lidar_error = (depth - scene.lidar)[scene.lidar > 0].abs().mean()
    stereo_error = (1 / depth - 1 / scene.stereo)[scene.stereo > 0].abs().mean()
    assert lidar_error.item() == pytest.approx(lidar, rel=0.05)
    assert stereo_error.item() == pytest.approx(stereo, rel=0.05)


def test_a_loose_target_does_not_make_the_map_worse_on_purpose():
    scene = problem.load_scene(stride=4)
    model, objective = problem.DepthPyramid(scene), problem.make_objective(stereo=0.05)
    list(problem.train(model, scene, objective, 400))
    assert objective.report()["stereo"].status == "slack"
    assert problem.measure(model(), scene)["stereo"] < 0.04  # Hold would push it to 0.05.


def test_the_sensors_have_the_stated_noise_and_the_metrics_avoid_them():
    scene = problem.load_scene()
    terms = problem.measure(scene.truth.where(scene.truth > 0, 3.0), scene)
    assert terms["lidar"].item() == pytest.approx(problem.LIDAR_NOISE, rel=0.03)
    assert terms["stereo"].item() == pytest.approx(problem.STEREO_NOISE, rel=0.03)
    owners = torch.stack([scene.lidar > 0, scene.stereo > 0, scene.unseen]).sum(0)
    assert torch.equal(owners, sp.depth.valid(scene.truth).long())
    assert 0.9 < owners.float().mean() < 0.95


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_a_short_run_on_a_terminal_shows_each_term_and_admits_its_miss(tmp_path):
    folder = tmp_path / "new" / "folder"
    options = ["--steps=3", "--lidar-target=0.03", "--stereo-target=0.01", f"--output={folder}"]
    screen, terminal = os.openpty()
    process = subprocess.Popen(
        [sys.executable, "-m", "setpoint", "demo", *options], stdout=terminal, stderr=terminal
    )
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as stream:
        while chunk := stream.read(4096):  # Linux ends a terminal's output with an error.
            shown += chunk
    text = shown.decode()

    assert process.wait() == 0
    for name, target in [("lidar", 0.03), ("stereo", 0.01)]:
        assert re.search(rf"{name} +\S+ +target {target} +weight", text)
        assert f"{name} DID NOT REACH its target of {target}" in text
    assert sorted(path.name for path in folder.iterdir()) == ["depth.png", "steering.png"]


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("--lidar-target", "nan"),
        ("--lidar-target", "0"),
        ("--stereo-target", "inf"),
        ("--stereo-target", "low"),
        ("--steps", "0"),
        ("--steps", "1.5"),
        ("--device", "abacus"),
        ("--device", "cuda:99"),
        ("--device", "meta"),
    ],
)
def test_a_bad_option_is_named(option, value, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", option, value])
    assert re.search(f"argument {option}: .*'{value}'", capsys.readouterr().err)


def test_an_unusable_folder_is_refused_before_training(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["demo", "--output", str(tmp_path / "file")]) == 1
    out, err = capsys.readouterr()
    assert not out
    assert "--output must be a folder" in err


def test_without_the_extra_it_prints_the_install_command(tmp_path):
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['matplotlib', 'scipy', 'skimage']));"
        "from setpoint.cli import main; sys.exit(main(['demo']))"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, cwd=tmp_path
    )
    assert done.returncode == 1
    assert 'pip install ".[demo]"' in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_the_demo_lands_on_a_gpu(tmp_path, capsys):
    assert main(["demo", "--device", "cuda", "--output", str(tmp_path)]) == 0
    assert capsys.readouterr().out.count("reached its target") == 2
