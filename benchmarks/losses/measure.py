"""Interleaved timing of forward plus backward, peak memory, and counts. Each gives plain rows."""

import random
from itertools import accumulate
from statistics import median

import torch

from benchmarks.losses.counts import count

# A peer that takes this many times as long as the best one is not timed further.
HOPELESS = 2.5
LEAST_ROUNDS, MOST_ROUNDS, SECONDS = 9, 300, 0.5


def timed(workload, mode, device, clock):
    """Median seconds and peak bytes, for each share of holes."""
    torch.compiler.reset()
    rivals = _contenders(workload, device, clock, HOPELESS if mode == "eager" else 1)
    callables = {
        "function": workload.module.function,
        "module": workload.module(**workload.options).to(device),
        **rivals,
    }
    if workload.peer_module:
        callables["peer module"] = workload.peer_module()
    if mode == "compiled":
        callables = {name: torch.compile(loss) for name, loss in callables.items()}
    for holes in workload.holes:
        steps = _steps(workload, callables, holes, device)
        for step in steps.values():
            step()
        times = _race(steps, clock)
        best = min(rivals, key=times.get)
        yield _row(workload, mode, holes, best) | {
            "seconds": [times["function"], times["module"]],
            "peer_seconds": [times[best], times.get("peer module", times[best])],
            "memory": [_peak_memory(steps[name], device) for name in ("function", best)],
        }


def counted(workload):
    """Operations, bytes and waits for the device: setpoint's, then the usual form's."""
    (usual, peer), holes = next(iter(workload.peers.items())), workload.holes[0]
    steps = _steps(workload, {"function": workload.module.function, usual: peer}, holes, "meta")
    ours, theirs = [count(step, 1 - holes) for step in steps.values()]
    pairs = {name: [a, b] for name, a, b in zip(ours._fields, ours, theirs, strict=True)}
    return _row(workload, "counts", holes, usual) | pairs


def _row(workload, mode, holes, peer):
    described = {name: getattr(workload, name) for name in ("name", "size", "shape", "goal")}
    return {"mode": mode, **described, "holes": holes, "peer": peer}


def _contenders(workload, device, clock, margin):
    """The usual form, and the peers whose time in eager mode is within `margin` of the best."""
    if len(workload.peers) == 1:
        return workload.peers
    steps = _steps(workload, workload.peers, workload.holes[0], device)
    times = {name: min(_time(step, clock) for _ in range(3)) for name, step in steps.items()}
    limit = margin * min(times.values())
    usual = next(iter(times))
    return {name: workload.peers[name] for name in times if name == usual or times[name] <= limit}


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
        if leaves[0].is_cuda:
            torch.cuda.synchronize()

    return step


def _time(step, clock):
    start = clock()
    step()
    return clock() - start


def _race(steps, clock):
    samples = {name: [] for name in steps}
    names, start = list(steps), clock()
    for done in range(MOST_ROUNDS):
        if done >= LEAST_ROUNDS and clock() - start > SECONDS:
            break
        # Whatever runs after a large allocation pays for it, so the order changes each round.
        random.Random(done).shuffle(names)
        for name in names:
            samples[name].append(_time(steps[name], clock))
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
