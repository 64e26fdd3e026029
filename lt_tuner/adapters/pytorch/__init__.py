"""The private names of torch that eager calls need. tests/unit/test_torch_adapter.py notices when one moves.

Most are fast paths: a launch has about a microsecond for each, and the public forms take several.
"""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from lt_tuner.errors import NoGpuError

_C: Any = torch._C


def _no_cuda(*_: object) -> NoReturn:
    raise NoGpuError(f"torch {torch.__version__} is built without CUDA")


def _cuda(name: str) -> Any:
    return getattr(_C, name) if torch.backends.cuda.is_built() else _no_cuda


current_stream: Callable[[int], int] = _cuda("_cuda_getCurrentRawStream")
current_device: Callable[[], int] = _cuda("_cuda_getDevice")
is_capturing: Callable[[], bool] = _cuda("_cuda_isCurrentStreamCapturing")
spin: Callable[[int], None] = torch.cuda._sleep  # holds the current stream for so many clock cycles

# (bytes, stream) -> address on the current device. Inside a capture it comes from that graph's own pool.
allocate: Callable[[int, int], int] = _cuda("_cuda_cudaCachingAllocator_raw_alloc")
release: Callable[[int], None] = _cuda("_cuda_cudaCachingAllocator_raw_delete")
# (shape, strides, dtype) -> tensor on the current device.
empty_cuda: Callable[..., torch.Tensor] = _C._dynamo.guards._empty_strided_cuda
# (tensor, shape, strides) -> the same memory, which autograd does not know for a view.
reinterpret: Callable[..., torch.Tensor] = _C._dynamo.guards._reinterpret_tensor

stock_linear = _C._nn.linear  # `F.linear`, whatever a program has put in its place
scaled_mm, int_mm, grouped_mm = torch._scaled_mm, torch._int_mm, torch._grouped_mm

fp32_precision: Callable[[], str] = partial(_C._get_fp32_precision_getter, "cuda", "matmul")
_fp16_reduction = _C._get_cublas_allow_fp16_reduced_precision_reduction
_fp16_accumulation = _C._get_cublas_allow_fp16_accumulation
_bf16_reduction = _C._get_cublas_allow_bf16_reduced_precision_reduction
_blas_library = _C._get_blas_preferred_backend

dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
current_dispatch_mode = _python_dispatch._get_current_dispatch_mode
without_dispatch_mode = _python_dispatch._pop_mode_temporarily
has_function_modes: Callable[[], bool] = _C._is_torch_function_mode_enabled
_jit_tracing, _func_transforms = _C._is_tracing, _C._are_functorch_transforms_active
_tensor_guards = _C._dynamo.guards.TensorGuards
# Forward-mode autograd is on while `FORWARD_AD[LEVEL] >= 0`. A function would cost the hot path a call.
FORWARD_AD, LEVEL = vars(forward_ad), "_current_level"

# For tensor subclasses and operators.
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
make_wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass
no_torch_function = _C._disabled_torch_function_impl
is_alias_of: Callable[[torch.Tensor, torch.Tensor], bool] = _C._is_alias_of
schema_of: Callable[[Any], Any] = attrgetter("_schema")
unregister: Callable[[torch.library.Library], None] = methodcaller("_destroy")

# An integration may add a subclass whose `__torch_function__` only passes calls on.
PLAIN_TYPES: set[type] = {torch.Tensor, torch.nn.Parameter}

# `torch.compiler.disable`, but it imports the compiler only when the function is first called.
never_compiled: Callable[[Callable[..., Any]], Callable[..., Any]] = torch._disable_dynamo  # type: ignore[attr-defined]


def precision_switches(dtype: torch.dtype) -> Callable[[], object]:
    """Returns a reader of torch's settings that change the algorithm for this type."""
    if dtype == torch.float16:
        return lambda: (_fp16_reduction(), _fp16_accumulation(), _blas_library())
    return lambda: (dtype == torch.bfloat16 and _bf16_reduction(), _blas_library())


def is_observed() -> bool:
    """Whether a tracer, vmap or forward-mode autograd is watching, which a raw launch would escape."""
    return bool(dispatch_modes() or _jit_tracing() or _func_transforms() or FORWARD_AD[LEVEL] >= 0)


def guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Returns a test that other tensors have these types, devices, shapes, strides and `requires_grad`.

    It compares dispatch keys too, and so notices autocast, tracers and transforms.
    """
    sizes, strides = [list(each.shape) for each in tensors], [list(each.stride()) for each in tensors]
    check: Callable[..., bool] = _tensor_guards(
        *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    ).check
    return check


def is_plain(tensor: object) -> bool:
    """Whether the value is a tensor whose class has no say in what torch's functions do with it."""
    kind = type(tensor)
    return kind in PLAIN_TYPES or (
        isinstance(tensor, torch.Tensor)
        and kind.__torch_function__ is torch.nn.Parameter.__torch_function__  # type: ignore[attr-defined]
        and not is_wrapper(tensor)
    )


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether the tensor's class implements operators itself, as torchao's weights and DTensor do."""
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
    """The type that autocast converts operands to, or None if autocast is off."""
    if device_type in ("cuda", "cpu") and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def autocast_off(device_type: str) -> AbstractContextManager[object]:
    return torch.autocast(device_type, enabled=False) if autocast_dtype(device_type) else nullcontext()


@contextmanager
def autograd_on() -> Iterator[None]:
    """Enables autograd, even inside an operator's kernel, where torch has switched it off."""
    keys, readmit = _C.DispatchKey, _C._SetExcludeDispatchKeyGuard
    with (
        readmit(keys.AutogradFunctionality, False),
        readmit(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def shallow_copy(module: torch.nn.Module) -> Any:
    """Returns a module with the same children and tensors, which can be replaced in it alone."""
    twin = copy.copy(module)
    vars(twin).update({name: dict(vars(module)[name]) for name in ("_modules", "_parameters", "_buffers")})
    return twin


def has_kernel(operator: str, backend: str) -> bool:
    exists = torch._C._dispatch_has_kernel(operator)
    return exists and torch._C._dispatch_has_kernel_for_dispatch_key(operator, backend)


def python_native_operators() -> set[str]:
    """The operators for which torch itself registers kernels written in Python, as newer versions do."""
    native = getattr(torch.backends, "python_native", None)
    return {each for dsl in native.all_dsls for each in native.get_dsl_operations(dsl)} if native else set()


def cuda_graph_trees() -> Any:
    """The module that holds the CUDA graphs of `torch.compile`, or None if nothing has needed it."""
    return sys.modules.get("torch._inductor.cudagraph_trees")


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    before = fp32_precision()
    torch.backends.cuda.matmul.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
