"""Run the recipes on three seeds, and write their tables into results.md."""

import argparse
import logging
from importlib import import_module
from pathlib import Path

from benchmarks.pages import write_block

RECIPES = "entropy", "experts", "physics", "vae_gan"
SEEDS = 0, 1, 2  # the recipes and the other methods' settings were chosen on seeds 3 and 4


def table(results: dict[str, list[dict[str, float]]]) -> str:
    """A row for each method, with the range of each figure over its runs."""
    columns = list(next(iter(results.values()))[0])
    rows = [["Method", *columns], ["---"] * (len(columns) + 1)]
    for method, runs in results.items():
        figures = ([run[column] for run in runs] for column in columns)
        rows.append([method, *(f"{min(x):.3g} to {max(x):.3g}" for x in figures)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.recipes", description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    for name in parser.parse_args().recipes:
        recipe = import_module(f"benchmarks.recipes.{name}")
        logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
        text = table({arm: [recipe.run(arm, seed) for seed in SEEDS] for arm in recipe.ARMS})
        write_block(Path(__file__).with_name("results.md"), name, text)
        print(text, flush=True)


if __name__ == "__main__":
    main()
