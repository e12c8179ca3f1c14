"""Two DDP ranks with different data against one process on the joined batch. One launch."""

from functools import partial

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from tests.rules.cases import CASES, Run
from tests.stacks.ranks import on_two_ranks

STEPS = 12


def without_c(terms):
    return terms | {"c": 0 * terms["c"].detach()}


def work(rank, folder):
    rows, results = slice(16 * rank, 16 * rank + 16), {}

    def train(key, rule, where, edit=dict, **options):
        run = Run(rule, where, partial(DistributedDataParallel, **options))
        results[key] = run.train(STEPS, rows=rows, micro_batches=2, edit=edit), run.parameters()

    for case in CASES:
        train(case, *case)
        train(("lopsided", *case), *case, edit=without_c if rank else dict)
    train("find_unused", "Share", "parameters", find_unused_parameters=True)
    train("static", "Share", "parameters", static_graph=True)
    torch.save(results, f"{folder}/{rank}.pt")


def test_two_ranks_match_one_process(tmp_path):
    on_two_ranks(work, tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))

    for key, (weights, parameters) in first.items():
        assert torch.equal(weights, second[key][0]), key
        assert torch.equal(parameters, second[key][1]), key
        assert (weights[-1] > 0).all(), key
    wrapped = [(key, ("Share", "parameters")) for key in ("find_unused", "static")]
    for key, case in [*zip(CASES, CASES, strict=True), *wrapped]:
        run = Run(*case)
        assert_close(first[key], (run.train(STEPS), run.parameters()), msg=str(key))
