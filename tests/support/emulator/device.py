"""A second device with CUDA's rules, whose tensors keep their values in CPU tensors.

It refuses to mix with CPU tensors where CUDA does, fills fresh memory with NaN, and tells
`recording` of each operation that would be a launch or a copy, and of each synchronisation.
Inside `without_float64` it has the rules of Apple's MPS instead.
"""

import contextlib
import functools
import sys
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

DEVICE = None
"""The device, once `register` has run."""

_NAME = "emulated"
_CPU = torch.device("cpu")
_FACTORIES = (
    *("empty.memory_format", "empty_strided", "zeros", "ones", "full", "scalar_tensor"),
    *("arange", "arange.start", "arange.start_step", "eye", "eye.m", "linspace"),
    *("rand", "randn", "randint", "randint.low", "randperm"),
)
_SYNCHRONISING = {
    *("_local_scalar_dense", "equal", "allclose", "is_nonzero", "nonzero", "masked_select"),
    *("_unique2", "unique_dim", "unique_consecutive", "bincount"),
}
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_ACCUMULATING = ("scatter_add", "index_add", "scatter_reduce", "index_reduce", "put", "cumsum")
_LARGEST_FILLED = 2**28
"""More bytes than this are left untouched, so that they take no real memory."""

_recordings, _libraries = [], []
_form = SimpleNamespace(is_cuda=True)


class MixedDevices(RuntimeError):
    pass


@dataclass
class Recording:
    """What the device did. Each entry but a launch ends with the line of lattice that caused it."""

    operations: list = field(default_factory=list)  # torch's kernels, Triton's, and copies
    synchronisations: list = field(default_factory=list)
    atomic_float_sums: list = field(default_factory=list)  # whose order CUDA does not fix
    launches: list = field(default_factory=list)  # a `Launched` for each Triton kernel
    work: list = field(default_factory=list)  # a function that does each operation again

    def replay(self):
        """Do the same to the same memory with none of lattice's Python, as a CUDA graph does."""
        for each in self.work:
            each()


@contextlib.contextmanager
def without_float64():
    _form.is_cuda = False
    try:
        yield
    finally:
        _form.is_cuda = True


@contextlib.contextmanager
def recording():
    """Yield a `Recording` that is filled until the block ends."""
    _recordings.append(Recording())
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def note_launch(launched, again):
    _note("operations", launched.name)
    for each in _recordings:
        each.launches.append(launched)
        each.work.append(again)


def _note(kind, name):
    if _recordings:
        caller = _caller()
        where = caller and f" at {Path(caller.f_code.co_filename).name}:{caller.f_lineno}"
        for each in _recordings:
            getattr(each, kind).append(name + (where or ""))


def _caller():
    """Return the innermost frame that runs lattice's own code, if any."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((f for f in frames if f.f_globals.get("__name__", "").startswith("lattice.")), None)


class DeviceTensor(torch.Tensor):
    """A tensor on the device. `host` is the CPU tensor that has its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            host.shape,
            strides=host.stride(),
            storage_offset=host.storage_offset(),
            dtype=host.dtype,
            device=DEVICE,
        )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _dispatch(operator, *args, **(kwargs or {}))

    def __repr__(self):
        return f"DeviceTensor({self.host})"

    def data_ptr(self):
        return self.host.data_ptr()

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise MixedDevices("a tensor on the device cannot become an array without a copy")
        return self.detach().cpu().numpy(force=True)


def _host(value):
    return value.host if isinstance(value, DeviceTensor) else value


def _dispatch(operator, *args, **kwargs):
    if operator.namespace == "lattice":  # Its body runs on the device's tensors, as on any other.
        return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args)
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    if operator.has_kernel_for_dispatch_key(composite):  # Inference mode leaves these whole.
        return operator._op_dk(composite, *args, **kwargs)
    name = operator.overloadpacket.__name__
    tensors = _tensors((args, kwargs))
    stays = kwargs.get("device") is None or kwargs["device"].type == _NAME
    is_work = not operator.is_view and "empty" not in name and name != "_unsafe_view"
    if is_work:
        _note("operations", name)
    _check_devices(name, tensors, args)
    if _synchronises(name, stays, args, kwargs):
        _note("synchronisations", name)
    if name.rstrip("_") in _ACCUMULATING and args[0].is_floating_point():
        _note("atomic_float_sums", name)
    if "device" in kwargs:
        kwargs["device"] = _CPU
    given = {id(_host(each)): each for each in tensors}

    def wrap(result):
        if not torch.is_tensor(result):
            return result
        if operator._schema.is_mutable and id(result) in given:
            return _with_shape_of(given[id(result)], result)
        if "empty" in name and result.untyped_storage().nbytes() <= _LARGEST_FILLED:
            result.untyped_storage().fill_(255)
        return DeviceTensor(result) if stays else result

    run = functools.partial(operator, *tree_map(_host, args), **tree_map(_host, kwargs))
    results = run()
    # torch 2.14 gives unwritten memory even for a copy from MPS into a CPU's float64.
    is_wide = any(getattr(each, "dtype", 0) == torch.float64 for each in tree_leaves(results))
    if is_wide and not _form.is_cuda:
        raise TypeError(f"{name} gives float64, which this device lacks")
    for each in _recordings if is_work else ():
        each.work.append(lambda: torch._foreach_copy_(_tensors(results), _tensors(run())))
    return tree_map(wrap, results)


def _tensors(tree):
    return [each for each in tree_leaves(tree) if torch.is_tensor(each)]


def _with_shape_of(tensor, host):
    """Return `tensor`, after following an operation that has changed its shape in place."""
    place = host.storage_offset(), host.shape, host.stride()
    if (tensor.storage_offset(), tensor.shape, tensor.stride()) != place:
        with torch.utils._mode_utils.no_dispatch(), torch._C._PreserveDispatchKeyGuard():
            torch._C._set_meta_in_tls_dispatch_include(True)
            tensor.set_(tensor.untyped_storage(), *place)
    return tensor


def _check_devices(name, tensors, args):
    """CUDA takes a CPU tensor as a scalar that is only read, as an index, or to copy it."""
    if name in _INDEXING and isinstance(args[0], DeviceTensor):
        tensors = [each for each in args[2:] if torch.is_tensor(each)]
    for each in tensors if name != "copy_" else ():
        is_written = name.endswith("_") and each is args[0]
        if not isinstance(each, DeviceTensor) and (each.dim() or is_written):
            raise MixedDevices(f"{name} is given tensors on two devices, {DEVICE} and cpu")


def _synchronises(name, stays, args, kwargs):
    if name == "_to_copy":
        return not (stays or kwargs.get("non_blocking"))
    if name == "copy_":
        target, source, *non_blocking = args
        # `moved` asks for a copy that does not block only from a device whose type is "cuda".
        is_moved = (
            isinstance(target, DeviceTensor) and getattr(_caller(), "f_code", None) is _moved()
        )
        return target.device != source.device and not (any(non_blocking) or is_moved)
    if name in _INDEXING:
        indices = [each for each in args[1] if each is not None]
        return any(each.dtype == torch.bool or each.device == _CPU for each in indices)
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in _SYNCHRONISING


def _moved():
    from lattice._tensors import moved

    return moved.__code__


def register():
    """Add the device to torch, for the rest of this process."""
    global DEVICE  # noqa: PLW0603
    _setup_privateuseone_for_python_backend(_NAME)
    DEVICE = torch.device(_NAME, 0)
    # torch has no thread for this device's backward passes.
    torch.autograd.set_multithreading_enabled(False)
    module = getattr(torch, _NAME)
    module.get_rng_state = lambda *_: torch.get_rng_state()
    module.set_rng_state = lambda state, *_: torch.set_rng_state(state)
    module.device = lambda *_: contextlib.nullcontext()
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    torch.Tensor.is_cuda = property(lambda tensor: _form.is_cuda and tensor.device.type == _NAME)
    stream = SimpleNamespace(synchronize=lambda: _note("synchronisations", "synchronize"))
    torch.cuda.current_stream = lambda device=None: stream
    _register_factories()
    _count_as_plain()


def _register_factories():
    """Send `_dispatch` the operators that have no tensor of the device to lead them there."""
    _libraries.append(torch.library.Library("aten", "IMPL"))

    def register_one(name, function):
        _libraries[-1].impl(name, function, "PrivateUse1")

    for name in _FACTORIES:
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        register_one(name, lambda *args, op=operator, **kwargs: _dispatch(op, *args, **kwargs))
    # `torch.tensor` copies to the device with subclasses switched off.
    copy = torch.ops.aten.copy_.default
    register_one("_copy_from", lambda source, target, *rest: _dispatch(copy, target, source, *rest))


def _count_as_plain():
    """Let lattice take the path of a GPU's tensors, which are no subclass."""
    from lattice import _torch

    _torch._PLAIN_TYPES += (DeviceTensor,)
