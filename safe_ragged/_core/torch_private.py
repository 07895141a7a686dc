"""The private names of PyTorch that we use. Without one of them, calls take a slower, ordinary way."""

from __future__ import annotations

import importlib
import os
import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode

if TYPE_CHECKING:
    from torch.distributed import DeviceMesh

_switch = os.environ.get("SAFE_RAGGED_SHORTCUTS") or "1"
if _switch not in ("0", "1"):
    raise ValueError(f"SAFE_RAGGED_SHORTCUTS: expected '0' or '1', got {_switch!r}")
shortcuts = _switch == "1"
"""Whether an eager call may go round PyTorch's dispatcher, and a launch round Triton's Python code."""


def give_up_shortcuts(reason: Exception) -> None:
    """Turn the shortcuts off for this process. Only the first call warns."""
    global shortcuts
    if shortcuts:
        shortcuts = False
        message = f"safe_ragged takes more host time, since PyTorch or Triton has changed a private name: {reason!r}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


try:
    _frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
    _n_dispatch_modes = torch._C._len_torch_dispatch_stack
    _has_dispatch_key = torch._C._dispatch_tls_is_dispatch_key_included
    _PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
    _has_transforms = torch._C._are_functorch_transforms_active
    _is_jit_tracing = torch._C._is_tracing
    if torch.version.cuda:
        current_device = torch._C._cuda_getDevice
        current_stream = torch._C._cuda_getCurrentRawStream
        empty_on_current_device = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    _is_complete = True
except AttributeError as error:
    _is_complete = False
    give_up_shortcuts(error)

unsafe_view = getattr(getattr(torch.ops.aten, "_unsafe_view", None), "default", None)
"""The view that autograd takes for a new tensor, as in `matmul`. None if PyTorch lacks it."""

try:
    _collectives: Any = importlib.import_module("torch.distributed._functional_collectives")
except ImportError:
    _collectives = None

_OLDER_DYNAMO = torch.__version__ < "2.13"


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which an older Dynamo takes for true in every trace."""
    return torch.compiler._is_exporting_flag if _OLDER_DYNAMO else torch.compiler.is_exporting()


def is_intercepted() -> bool:
    """Whether a tracer, a dispatch mode or a transform wants to see the operations on plain tensors."""
    if not _is_complete:
        return get_proxy_mode() is not None or torch.jit.is_tracing()
    return (
        _frame_callback() is not None  # in a frame that Dynamo skipped, whose callees it still traces
        or _n_dispatch_modes() > 0
        or _has_dispatch_key(_PRE_DISPATCH)
        or _has_transforms()
        or _is_jit_tracing()
    )


def has_transforms() -> bool:
    """Whether a transform of `torch.func` is known to be running."""
    return _is_complete and _has_transforms()


def hides_gradients() -> bool:
    """Whether a call may be differentiated though none of its tensors says so: under `vmap`, or from its trace."""
    if has_transforms() or is_exporting():
        return True
    return not torch.compiler.is_compiling() and (get_proxy_mode() is not None or torch.jit.is_tracing())


def may_have_tangents() -> bool:
    """False only outside forward-mode differentiation, which saves a look at each tensor."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_in_autograd_function() -> bool:
    """Whether this is known to be an `autograd.Function`'s forward pass, which alone turns forward mode off too."""
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
        return False
    return not getattr(torch._C, "_is_fwd_grad_enabled", lambda: True)()


shown_functions: list[Any] = []


def _look_at_function(context: Any) -> None:
    variable = context.get_local("function")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    shown_functions.append(variable.kernel if hasattr(variable, "kernel") else variable.value)


def show_function(function: Any) -> None:
    """While Dynamo traces, append the real object behind a Triton function to `shown_functions`."""
    from torch._dynamo.comptime import comptime  # here, so that only this fails without it

    comptime(_look_at_function)


def all_to_all(tensor: Tensor, n_sent: list[int], n_received: list[int], mesh: DeviceMesh) -> Tensor:
    """Send `n_sent[i]` rows to rank `i` of `mesh`, and return what arrives. Differentiable, and traceable."""
    if hasattr(_collectives, "all_to_all_single_autograd"):
        return _collectives.wait_tensor(_collectives.all_to_all_single_autograd(tensor, n_received, n_sent, mesh))
    from torch.distributed.nn.functional import all_to_all_single  # public, but it breaks a graph

    out = tensor.new_empty((sum(n_received), *tensor.shape[1:]))
    return all_to_all_single(out, tensor, n_received, n_sent, mesh.get_group())
