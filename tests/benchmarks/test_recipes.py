"""The recipes' programs, the usual methods against their formulas, and what the page claims."""

import math

import pytest
import torch

from benchmarks.recipes import entropy, experts, physics, vae_gan
from benchmarks.recipes.__main__ import table

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def recommended(recipe):
    (arm,) = (arm for arm in recipe.ARMS if arm.startswith("**"))
    return arm


@pytest.mark.parametrize("recipe", [entropy, experts, physics, vae_gan], ids=lambda x: x.__name__)
def test_each_method_trains_in_its_own_way(recipe):
    results = [tuple(recipe.run(arm, 0, steps=20).values()) for arm in recipe.ARMS]
    assert all(math.isfinite(x) for figures in results for x in figures)
    assert len(set(results)) >= len(results) - 1  # over one step of L-BFGS, steering is freezing


@pytest.mark.parametrize("problem", [physics.Heat, physics.Helmholtz])
def test_the_exact_solution_solves_its_equation(problem):
    model = problem()
    model.forward = model.exact
    assert all(term < 1e-8 for term in model.terms().values())


def test_the_adaptive_bonus_is_on_only_below_the_floor():
    bonus, losses = entropy.AdaptiveBonus(0.1), []
    for value in 0.4, 0.4, 0.6, 0.4:
        losses.append(bonus({"policy": 0, "entropy": torch.tensor(value)}).item())
        bonus.step()
    assert losses == pytest.approx([-0.04, -0.042, 0, -0.042])


def test_the_switch_loss_is_its_weight_when_the_load_is_even():
    assert experts.SwitchLoss(0.25).loss(0, torch.full((3, 16), 1 / 16), torch.ones(16)) == 0.25


def test_the_frechet_distance_of_a_shifted_and_scaled_set():
    points = torch.randn(500, 3)
    points -= points.mean(0)
    expected = 3 + points.var(0).sum().item()
    assert vae_gan.frechet_distance(points, 2 * points + 1) == pytest.approx(expected, rel=1e-4)


def test_a_cell_is_the_range_over_the_seeds():
    assert table({"one": [{"loss": 2.0}, {"loss": 1.234}]}).endswith("| one | 1.23 to 2 |\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "ranges"),
    [
        (entropy, {"Lowest entropy": (0.25, 0.5), "Last entropy": (0.45, 0.55)}),
        (experts, {"Top load in the test": (1, 1.15)}),
        (physics, {"Helmholtz: error": (0, 3e-3), "Heat: error": (0, 1e-3)}),
        (vae_gan, {"KL": (7.5, 8.5), "Test error": (0, 0.12)}),
    ],
    ids=["entropy", "experts", "physics", "vae_gan"],
)
def test_the_recipe_works_on_a_new_seed(recipe, ranges):
    figures = recipe.run(recommended(recipe), seed=5)
    assert all(low <= figures[name] <= high for name, (low, high) in ranges.items()), figures
