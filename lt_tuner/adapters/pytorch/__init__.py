"""torch's private fast paths, in one place, each with a public fallback.

A launch has about a microsecond for each of these, and the public forms take several.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, reduce
from typing import Any

import torch
from torch.autograd import forward_ad


def _private(path: str, fallback: Callable[..., Any]) -> Any:
    try:
        return reduce(getattr, path.split("."), torch._C)
    except AttributeError:
        return fallback


def _never() -> bool:
    return False


current_stream: Callable[[int], int] = _private(
    "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
current_device: Callable[[], int] = _private("_cuda_getDevice", torch.cuda.current_device)
is_capturing: Callable[[], bool] = _private(
    "_cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing
)

# (bytes, stream) -> address on the current device. Inside a capture it comes from that graph's own pool.
allocate: Callable[[int, int], int] = _private(
    "_cuda_cudaCachingAllocator_raw_alloc",
    lambda size, stream: torch.cuda.caching_allocator_alloc(size, stream=stream),
)
release: Callable[[int], None] = _private(
    "_cuda_cudaCachingAllocator_raw_delete", torch.cuda.caching_allocator_delete
)

# (shape, strides, dtype) -> tensor on the current device.
empty_cuda: Callable[..., torch.Tensor] = _private(
    "_dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)

# (tensor, shape, strides) -> the same memory, which autograd does not know for a view.
reinterpret: Callable[..., torch.Tensor] = _private("_dynamo.guards._reinterpret_tensor", torch.as_strided)

fp32_precision: Callable[[], str] = partial(
    _private("_get_fp32_precision_getter", lambda *_: torch.backends.cuda.matmul.fp32_precision),
    "cuda",
    "matmul",
)

_tensor_guards = _private("_dynamo.guards.TensorGuards", _never)
dispatch_modes: Callable[[], int] = _private("_len_torch_dispatch_stack", _never)
has_function_modes: Callable[[], bool] = _private("_is_torch_function_mode_enabled", _never)
_jit_tracing: Callable[[], bool] = _private("_is_tracing", _never)
_func_transforms: Callable[[], bool] = _private("_are_functorch_transforms_active", _never)


_fp16_reduction = _private("_get_cublas_allow_fp16_reduced_precision_reduction", _never)
_fp16_accumulation = _private("_get_cublas_allow_fp16_accumulation", _never)
_bf16_reduction = _private("_get_cublas_allow_bf16_reduced_precision_reduction", _never)
_blas_library = _private("_get_blas_preferred_backend", _never)

# `torch.compiler.disable`, but it imports the compiler only when the function is first called.
never_compiled: Callable[[Callable[..., Any]], Callable[..., Any]] = getattr(
    torch, "_disable_dynamo", torch.compiler.disable
)


def precision_switches(dtype: torch.dtype) -> Callable[[], object]:
    """Returns a reader of torch's settings that change the algorithm for this type."""
    if dtype == torch.float16:
        return lambda: (_fp16_reduction(), _fp16_accumulation(), _blas_library())
    return lambda: (dtype == torch.bfloat16 and _bf16_reduction(), _blas_library())


def is_observed() -> bool:
    """Whether a tracer, vmap or forward-mode autograd is watching, which a raw launch would escape."""
    return bool(dispatch_modes() or _jit_tracing() or _func_transforms() or forward_ad._current_level >= 0)


def guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool] | None:
    """Tests in one call that other tensors have these types, devices, shapes, strides and `requires_grad`.

    It compares dispatch keys too, and so notices autocast, tracers and transforms.
    """
    if _tensor_guards is _never:
        return None
    sizes, strides = [list(each.shape) for each in tensors], [list(each.stride()) for each in tensors]
    check: Callable[..., bool] = _tensor_guards(
        *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    ).check
    return check


def is_plain(tensor: object) -> bool:
    """Whether it is a tensor whose class has no say in what torch's functions do with it."""
    kind = type(tensor)
    return kind in (torch.Tensor, torch.nn.Parameter) or (
        isinstance(tensor, torch.Tensor)
        and kind.__torch_function__ is torch.nn.Parameter.__torch_function__  # type: ignore[attr-defined]
        and not is_wrapper(tensor)
    )


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether its class implements torch's operators itself, as torchao's weights and DTensor do."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def needs_grad(tensors: Iterable[torch.Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def needs_only_a_kernel(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether no tracer, subclass, autocast or gradient stands between a call and the device's kernel."""
    return (
        all(is_plain(each) and each.layout is torch.strided and not each.is_nested for each in tensors)
        and not (is_observed() or needs_grad(tensors) or any(map(torch.is_neg, tensors)))
        and not autocast_dtype(tensors[0].device.type)
    )


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """What autocast is converting operands to, if it is on."""
    if device_type in ("cuda", "cpu") and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def autocast_off(device_type: str) -> AbstractContextManager[object]:
    return torch.autocast(device_type, enabled=False) if autocast_dtype(device_type) else nullcontext()


@contextmanager
def autograd_on() -> Iterator[None]:
    """Even inside an operator's kernel, where torch has switched it off."""
    keys, readmit = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        readmit(keys.AutogradFunctionality, False),
        readmit(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def has_kernel(operator: str, backend: str) -> bool:
    exists = torch._C._dispatch_has_kernel(operator)
    return exists and torch._C._dispatch_has_kernel_for_dispatch_key(operator, backend)


def python_native_operators() -> set[str]:
    """The operators for which torch itself registers kernels written in Python, as newer versions do."""
    native = getattr(torch.backends, "python_native", None)
    return {each for dsl in native.all_dsls for each in native.get_dsl_operations(dsl)} if native else set()


def spin(cycles: int) -> None:
    """Holds the current stream for a number of clock cycles."""
    torch.cuda._sleep(cycles)


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    before = fp32_precision()
    torch.backends.cuda.matmul.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
