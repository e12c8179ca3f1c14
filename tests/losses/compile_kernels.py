"""Compile SSIM's kernels for NVIDIA GPUs, without one, and print what each uses as JSON."""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from setpoint.losses._ssim import by_triton
from setpoint.losses._ssim.window import Window


class Absent:
    """A driver that only says which GPU to compile for."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability  # Triton keeps a cache for each device.

    def get_current_stream(self, device):
        return None

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def usage(compiled):
    """Registers, and bytes of stack and local memory, where spilled registers would go."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {name: int(size) for name, size in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", text)}


def run(shape, dtype, padding, kept, *, everything):
    """Forward and backward. `everything` adds a mask, a weight and the target's gradient."""
    pred = torch.empty(shape, dtype=dtype, requires_grad=True)
    target = torch.empty(shape, dtype=dtype, requires_grad=everything)
    mask, weight = (
        torch.empty(shape, dtype=x) if everything else None for x in (torch.bool, dtype)
    )
    window = Window(11, 1.5, 1.0, tuple(range(2 - len(shape), 0)), padding)
    result = by_triton.compare(pred, target, mask, weight, window, kept)
    (result if kept is None else result[0]).sum().backward()


def main():
    found = []

    def compile_only(kernel, planes, shape, plan, *arguments):
        compiled = kernel.warmup(*arguments, shape, plan, grid=(1,), **by_triton.OPTIONS)
        found.append(
            {"kernel": compiled.name, "sm": compiled.metadata.target.arch, **usage(compiled)}
        )

    by_triton.launch = compile_only
    for capability in (80, 90):
        triton.runtime.driver.set_active(Absent(capability))
        run((2, 3, 64, 64), torch.float32, "valid", 0, everything=False)
        run((2, 2, 13, 21, 23), torch.bfloat16, "reflect", None, everything=True)
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    main()
