"""Running one test on any back end."""

import contextlib
import importlib.util
import os

import pytest
import torch

import lattice

BACKENDS = ("reference", "cpu", "triton")
HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
IS_EMULATED = HAS_TRITON and not HAS_GPU and os.environ.get("TRITON_INTERPRET") != "1"
"""Whether Triton compiles its kernels, and `tests/support/emulator` runs them."""

emulator_only = pytest.mark.skipif(not IS_EMULATED, reason="needs TRITON_INTERPRET=0 and no GPU")


def is_interpreted(backend):
    return backend == "triton" and not (HAS_GPU or IS_EMULATED)


@contextlib.contextmanager
def running_on(backend):
    """Use `backend`, and yield the device that it computes on."""
    if backend == "triton" and not HAS_TRITON:
        pytest.skip("Triton is not installed")
    with contextlib.ExitStack() as stack:
        stack.enter_context(lattice.use_backend(backend))
        if is_interpreted(backend):
            from tests.support.interpreter import interpreting

            stack.enter_context(interpreting())
        if backend == "triton" and IS_EMULATED:
            yield _emulated_device()
        else:
            yield torch.device("cuda" if backend == "triton" and HAS_GPU else "cpu")


def _emulated_device():
    from tests.support.emulator import driver, native

    if native.COMPILER is None:
        pytest.skip("the PTX emulator needs a C compiler: install one, or name it in CC")
    return driver.emulator().get_active_torch_device()


def on(backend, function):
    """Return `function`, taking and returning CPU tensors, but computing on `backend`."""

    def call(*args, **kwargs):
        with running_on(backend) as device:

            def moved(value):
                return value.to(device) if torch.is_tensor(value) else value

            return function(*map(moved, args), **{k: moved(v) for k, v in kwargs.items()}).cpu()

    return call


def value_and_gradient(backend, function, scores, *args, upstream=None, **kwargs):
    """Return `function(scores, ...)`, and the gradient of its sum weighted by `upstream`."""
    scores = scores.detach().requires_grad_()
    with running_on(backend):
        value = on(backend, function)(scores, *args, **kwargs)
        upstream = torch.ones_like(value) if upstream is None else upstream.to(value.dtype)
        return value.detach(), torch.autograd.grad(value, scores, upstream)[0]


def assert_accurate(found, expected, scale=1.0):
    """The contract's accuracy, for (totals, posteriors) beside float64 ones."""
    (total, gradient), (true_total, true_gradient) = found, expected
    finite = true_total.isfinite()
    assert torch.equal(total[~finite].double(), true_total[~finite].double())
    error, size = (total - true_total)[finite].abs(), true_total[finite].abs()
    if total.dtype == torch.float64:
        assert (error <= 1e-12 * size.clamp(min=1)).all(), error
        torch.testing.assert_close(gradient, true_gradient, rtol=0, atol=1e-11 * scale)
    else:
        assert (error <= (1e-6 * size).clamp(min=1e-5)).all(), (error, size)
        torch.testing.assert_close(
            gradient.double(), true_gradient.double(), rtol=0, atol=2e-5 * scale
        )
