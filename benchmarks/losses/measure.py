"""Interleaved timing of forward plus backward, and peak memory."""

import random
from dataclasses import dataclass
from itertools import accumulate
from statistics import median

import torch

from benchmarks.losses.workloads import Workload

# A peer that takes this many times as long as the best one is neither timed further nor compiled.
HOPELESS = 2.5
LEAST_ROUNDS, MOST_ROUNDS, SECONDS = 5, 300, 0.4


@dataclass
class Row:
    """Median seconds and peak bytes, for one workload, share of holes and mode."""

    workload: Workload
    holes: float
    mode: str
    function: float
    module: float
    peer: float
    peer_module: float | None
    peer_name: str
    memory: int
    peer_memory: int

    @property
    def speedup(self):
        """The lesser of the function's and the module's."""
        return min(self.peer / self.function, (self.peer_module or self.peer) / self.module)


def measure(workload, modes, device, clock):
    """The rows of one workload."""
    torch.compiler.reset()
    peers = dict(workload.peers)
    for mode in modes:
        callables = {
            "function": workload.function,
            "module": workload.module(**workload.options).to(device),
            **peers,
        }
        if workload.peer_module:
            callables["peer module"] = workload.peer_module()
        if mode == "compiled":
            callables = {name: torch.compile(loss) for name, loss in callables.items()}
        for holes in workload.holes:
            torch.manual_seed(0)
            arguments, leaves = workload.inputs(workload.shape, holes, device)
            steps = {
                name: _step(workload, name, loss, arguments, leaves)
                for name, loss in callables.items()
            }
            for step in steps.values():
                step()
            if len(peers) > 1:
                first = {name: _time(steps[name], clock) for name in peers}
                for name in first:
                    if first[name] > HOPELESS * min(first.values()):
                        del peers[name], callables[name], steps[name]
            times = _race(steps, clock)
            best = min(peers, key=times.get)
            memory = [_peak_memory(steps[name], device) for name in ("function", best)]
            ours = times["function"], times["module"]
            yield Row(
                workload, holes, mode, *ours, times[best], times.get("peer module"), best, *memory
            )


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
