"""Triton kernels without a GPU: run by Triton's interpreter, or compiled for a GPU and not run.

TRITON_INTERPRET=1 must be set before Triton is first imported, and holds for the whole process. This switches the same
interpreter on for one `with` block.
"""

import contextlib
import functools
from unittest import mock


@contextlib.contextmanager
def interpreted():
    """Run every Triton launch on CPU tensors. Yields a list that gains (kernel, args, kwargs) for each launch."""
    import triton.language as tl
    from liger_kernel.ops import cross_entropy, geglu, rms_norm
    from triton.runtime import interpreter
    from triton.runtime.jit import JITFunction

    launches = []
    as_interpreted = functools.cache(lambda function: interpreter.InterpretedFunction(function))

    def launch(kernel, *args, grid, warmup, **kwargs):
        launches.append((kernel, args, kwargs))
        return as_interpreted(kernel.fn).run(*args, grid=grid, warmup=warmup, **kwargs)

    def call(kernel, *args, **kwargs):
        scope = interpreter._patch_lang(kernel.fn)
        try:
            return as_interpreted(kernel.fn).rewrite()(*args, **kwargs)
        finally:
            scope.restore()

    def convert(argument, own=interpreter._implicit_cvt):
        """The interpreter leaves a float argument as Python's, where the compiler makes it an fp32 scalar."""
        if not isinstance(argument, float):
            return own(argument)
        return tl.tensor(interpreter.TensorHandle(interpreter.np.array([argument], "float32"), tl.float32), tl.float32)

    def tanh(x):
        return 2 / (1 + tl.exp(-2 * x)) - 1

    with (
        mock.patch.object(JITFunction, "run", launch),
        mock.patch.object(JITFunction, "__call__", call),
        mock.patch.object(interpreter, "_implicit_cvt", convert),
        interpreter.np.errstate(all="ignore"),
        # These three come from CUDA's libdevice, which the interpreter lacks.
        mock.patch.object(rms_norm, "rsqrt", lambda x: tl.rsqrt(x)),
        mock.patch.object(geglu, "tanh", tanh),
        mock.patch.object(cross_entropy, "tanh", tanh),
    ):
        yield launches


@contextlib.contextmanager
def recorded():
    """Skip every Triton launch, which leaves its outputs unwritten. Yields the same list as `interpreted`."""
    from triton.runtime.jit import JITFunction

    launches = []

    def launch(kernel, *args, grid, warmup, **kwargs):
        launches.append((kernel, args, kwargs))

    with mock.patch.object(JITFunction, "run", launch):
        yield launches


def compile_launch(launch, compute_capability):
    """Compile a recorded launch for a GPU such as 75, as Triton would there, and return the binary."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    kernel, args, kwargs = launch
    target = GPUTarget("cuda", compute_capability, 32)
    backend = make_backend(target)
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*args, **kwargs)
    options, signature, constants, attributes = kernel._pack_args(backend, kwargs, *bound)
    source = ASTSource(kernel, signature, constants, attributes)
    return triton.compile(source, target=target, options=vars(options)).asm["cubin"]
