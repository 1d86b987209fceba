"""A race and bounds checker for Triton's interpreter, which runs a program as one thread.

It sees every access of a launch, and refuses:

- an address outside the tensors that were passed, or a gather index outside its source;
- an element that one program writes and another touches, unless both do so atomically;
- an element that one instruction writes and another touches, with no barrier between them. Which
  thread holds an element is the compiler's choice, so none is assumed to be the same;
- one store that names an address twice;
- a masked load without `other`, whose masked lanes are undefined on a GPU.
"""

import contextlib
import math
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter

_NOBODY, _SEVERAL = -1, -2
_READ, _WRITE, _ATOMIC = range(3)
_VERBS = ("reads", "writes", "atomically changes")


class KernelFault(AssertionError):
    pass


class _Buffer:
    """The memory of one storage that the launch's tensors span, and who touched it how."""

    def __init__(self, name, low, high):
        self.name, self.low, self.high = name, low, high
        # Address -> (program, barriers passed) of the last access. Sparse, for huge strides.
        self.last = ({}, {}, {})


class _Launch:
    def __init__(self):
        self.buffers, self.program, self.barriers = [], 0, 0

    def begin(self, tensors):
        self.buffers, self.program = [], -1
        spans = []
        for name, tensor in tensors:
            last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
            if tensor.numel():
                spans.append(
                    (tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize, name)
                )
        for low, high, name in sorted(spans):
            if self.buffers and low < self.buffers[-1].high:
                self.buffers[-1].high = max(self.buffers[-1].high, high)
            else:
                self.buffers.append(_Buffer(name, low, high))

    def access(self, kind, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size == 0:
            return
        low, high = int(addresses.min()), int(addresses.max())
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        buffer = next((b for b in self.buffers if b.low <= low and high + size <= b.high), None)
        if buffer is None:
            raise KernelFault(
                f"out of bounds: program {self.program} {_VERBS[kind]} outside a tensor"
            )
        distinct = set(addresses.tolist())
        if kind == _WRITE and len(distinct) < addresses.size:
            raise KernelFault(f"race: one store names an element of {buffer.name} twice")
        for other in (_READ, _WRITE, _ATOMIC):
            if other != kind or kind == _WRITE:
                last = buffer.last[other]
                for program, barriers in {last[at] for at in distinct & last.keys()}:
                    what = f"{_VERBS[kind]} an element of {buffer.name} that"
                    if program != self.program:
                        raise KernelFault(
                            f"race between programs: one {what} another {_VERBS[other]}"
                        )
                    if barriers == self.barriers:
                        raise KernelFault(
                            f"missing barrier: a thread {what} another {_VERBS[other]}"
                        )
        last = buffer.last[kind]
        shared = [at for at in distinct & last.keys() if last[at][0] != self.program]
        last.update(dict.fromkeys(distinct, (self.program, self.barriers)))
        last.update(dict.fromkeys(shared, (_SEVERAL, _NOBODY)))


def _poisoned(allocate):
    """Fill fresh memory with NaN. An integer gets the bits that a format reads as NaN."""

    def poisoned(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        if type(tensor) is torch.Tensor and tensor.dtype != torch.bool and not tensor.requires_grad:
            is_float = tensor.is_floating_point() or tensor.is_complex()
            tensor.fill_(math.nan if is_float else torch.iinfo(tensor.dtype).max)
        return tensor

    return poisoned


@contextlib.contextmanager
def checked():
    """Check every interpreted launch, and fill what `new_empty` returns with NaN."""
    if interpreter._patch_lang.__module__ == __name__:  # Already inside.
        yield
        return
    launch, builder = _Launch(), interpreter.InterpreterBuilder

    def before(owner, name, hook):
        original = getattr(owner, name)

        def patched(self, *args, **kwargs):
            hook(self, *args, **kwargs)
            return original(self, *args, **kwargs)

        return mock.patch.object(owner, name, patched)

    # The interpreter patches the language anew at each call of a helper, which is most of its time.
    patch_language, scopes = interpreter._patch_lang, {}

    def patch_language_once(function):
        # What gets patched depends on how a module imports the language, and a package has one way.
        package = function.__module__.partition(".")[0]
        if package not in scopes:
            scopes[package] = patch_language(function)
        return scopes[package]

    def begin(executor, *args, **kwargs):
        scopes.clear()
        named = [*zip(executor.arg_names, args, strict=False), *kwargs.items()]
        launch.begin([(name, arg) for name, arg in named if torch.is_tensor(arg)])

    def next_program(*_):
        launch.program += 1

    def barrier(*_):
        launch.barriers += 1

    def load(_, pointers, mask, other, *rest):
        # For a single element, the interpreter itself drops an `other` of 0.
        if other is None and mask.data.size > 1 and not mask.data.all():
            raise KernelFault("a masked load has no `other`")
        launch.access(_READ, pointers, mask)

    def gather(_, source, indices, axis):
        if indices.data.min() < 0 or indices.data.max() >= source.data.shape[axis]:
            raise KernelFault("out of bounds: a gather index lies outside its source")

    patches = [
        mock.patch.object(interpreter, "_patch_lang", patch_language_once),
        before(interpreter.GridExecutor, "__call__", begin),
        before(builder, "set_grid_idx", next_program),
        before(builder, "create_barrier", barrier),
        before(builder, "create_masked_load", load),
        before(builder, "create_masked_store", lambda _, p, v, m, *r: launch.access(_WRITE, p, m)),
        before(
            builder, "create_atomic_rmw", lambda _, o, p, v, m, *r: launch.access(_ATOMIC, p, m)
        ),
        before(builder, "create_gather", gather),
        mock.patch.object(torch.Tensor, "new_empty", _poisoned(torch.Tensor.new_empty)),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield
