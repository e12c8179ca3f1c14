"""Interleaved timing of forward plus backward, peak memory, and counts. Each gives plain rows."""

import random
import time
from itertools import accumulate
from statistics import median
from typing import NamedTuple
from unittest import mock

import torch

from benchmarks.losses.counts import count
from setpoint.losses._core import fusing
from setpoint.losses._ssim import by_torch

# A peer that takes this many times as long as the best one is not timed further.
HOPELESS = 1.5
MOST_ROUNDS = 300


class Timing(NamedTuple):
    """Where to race, and for how long at least."""

    device: str = "cpu"
    rounds: int = 7
    seconds: float = 0.3
    compiler: str = "inductor"

    def clock(self):
        """On a CPU, the time of this process alone. On a GPU, wall time once it has finished."""
        if self.device == "cpu":
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()


def timed(workload, mode, timing):
    """Median seconds and peak bytes, for each share of holes."""
    rivals = _contenders(workload, timing, HOPELESS if mode == "eager" else 1)
    callables = {"function": workload.module.function, **rivals}
    if mode == "compiled":
        torch.compiler.reset()
        callables = {
            name: torch.compile(f, backend=timing.compiler) for name, f in callables.items()
        }
    else:
        callables["module"] = workload.module(**workload.options).to(timing.device)
        if workload.peer_module:
            callables["peer module"] = workload.peer_module()
    for holes in workload.holes:
        steps = _steps(workload, callables, holes, timing.device)
        if workload.is_fused and workload.size != "small" and mode == "eager":
            steps["formula"] = _by_formula(steps["function"])
        times = race(steps, timing)
        best = min(rivals, key=times.get)
        yield _row(workload, mode, holes, best) | {
            "seconds": [times["function"], times.get("module", times["function"])],
            "peer_seconds": [times[best], times.get("peer module", times[best])],
            "formula_seconds": times.get("formula"),
            "memory": [_peak_memory(steps[name], timing.device) for name in ("function", best)],
        }


def _by_formula(step):
    """The step without any hand-written gradient."""
    for module in (fusing, by_torch):
        step = mock.patch.object(module, "is_plain_eager", lambda *_: False)(step)
    return step


def counted(workload):
    """Operations, bytes and waits for the device: setpoint's, then the usual form's."""
    (usual, peer), holes = next(iter(workload.peers.items())), workload.holes[0]
    steps = _steps(workload, {"function": workload.module.function, usual: peer}, holes, "meta")
    ours, theirs = [count(step, 1 - holes) for step in steps.values()]
    pairs = {name: [a, b] for name, a, b in zip(ours._fields, ours, theirs, strict=True)}
    return _row(workload, "counts", holes, usual) | pairs


def _row(workload, mode, holes, peer):
    names = "name", "size", "shape", "group", "reason"
    described = {name: getattr(workload, name) for name in names}
    return {"mode": mode, **described, "holes": holes, "peer": peer}


def _contenders(workload, timing, margin):
    """The peers whose time in eager mode is within `margin` of the best."""
    if len(workload.peers) == 1:
        return workload.peers
    steps = _steps(workload, workload.peers, workload.holes[0], timing.device)
    times = race(steps, timing._replace(rounds=1))
    limit = margin * min(times.values())
    return {name: workload.peers[name] for name in times if times[name] <= limit}


def _steps(workload, callables, holes, device):
    torch.manual_seed(0)
    arguments, leaves = workload.inputs(workload.shape, holes, device)
    return {name: _step(workload, name, f, arguments, leaves) for name, f in callables.items()}


def _step(workload, name, loss, arguments, leaves):
    keywords = dict(workload.options) if name == "function" else {}
    if workload.masked and name in ("function", "module"):
        *arguments, keywords["mask"] = arguments

    def step():
        loss(*arguments, **keywords).backward()
        for leaf in leaves:
            leaf.grad = None

    return step


def _time(step, timing):
    start = timing.clock()
    step()
    return timing.clock() - start


def race(steps, timing):
    """Each step's median seconds, after a first call of each."""
    for step in steps.values():
        step()
    samples = {name: [] for name in steps}
    names, start = list(steps), timing.clock()
    for done in range(MOST_ROUNDS):
        if done >= timing.rounds and timing.clock() - start > timing.seconds:
            break
        # Each step leaves the caches in its own state, so the order changes each round.
        random.Random(done).shuffle(names)
        for name in names:
            samples[name].append(_time(steps[name], timing))
    return {name: median(times) for name, times in samples.items()}


def _peak_memory(step, device):
    """The most that torch holds during a step, beyond the inputs."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))
