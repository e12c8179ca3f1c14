"""Runs a function on two gloo ranks."""

import os
import tempfile
from datetime import timedelta
from warnings import simplefilter

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from setpoint import SetpointWarning

# Ranks are forked from a server that has imported these once, which saves seconds on each launch.
# A forked process also skips Python's shutdown, which gloo's threads can abort.
PRELOADED = ["pytest", "torch.distributed.fsdp", "lightning", "transformers.trainer"]


def on_two_ranks(function, *args):
    """Call `function(rank, *args)` in two processes, and raise what either raises."""
    mp.set_forkserver_preload(PRELOADED)
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(_run, (f"{folder}/store", function, args), 2, start_method="forkserver")


def _run(rank, store, function, args):
    simplefilter("error", SetpointWarning)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=120), world_size=2, rank=rank
    )
    function(rank, *args)
    dist.barrier()
    if torch.__version__ >= "2.7":  # before that, gloo can hang here
        dist.destroy_process_group()


def assert_ranks_agree(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    assert values[0] == values[1]
