"""Compile the fused kernel with no GPU. Prints each capability, resource usage and instruction.

The arguments pass through Triton's own binder, as CuPy's do in a launch.
"""

import re
import subprocess
import tempfile
from types import SimpleNamespace

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from karhunen._backend import triton_kernel
from karhunen._backend.cupy_backend import _Pointer


def compile_kernel(capability, width):
    kernel, target = triton_kernel.exp_product_kernel, GPUTarget("cuda", capability, 32)
    compiler = make_backend(target)
    pointer = _Pointer(SimpleNamespace(dtype=np.dtype("float32"), data=SimpleNamespace(ptr=4096)))
    arguments = [*[pointer] * 5, 1000, 500, 32, 0, 1024, 1.0]
    arguments += triton_kernel.get_constants(width).values()
    bind = create_function_from_signature(kernel.signature, kernel.params, compiler)
    packed = kernel._pack_args(compiler, triton_kernel.OPTIONS, *bind(*arguments))
    return triton.compile(ASTSource(kernel, *packed[1:]), target, triton_kernel.OPTIONS)


def describe_resources(compiled):
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = re.search("REG:.*", subprocess.check_output(command, text=True))[0]
    return usage, *re.findall(r"wgmma\.mma_async|mma\.sync", compiled.asm["ptx"])[:1]


if __name__ == "__main__":
    for width in (34, 786):  # One block of features, and a loop over them.
        for capability in (80, 89, 90):
            print(capability, *describe_resources(compile_kernel(capability, width)))
