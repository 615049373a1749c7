"""A PrivateUse1 device named `npu`, written in Python: its memory is the CPU's, and so are its kernels.

Importing this registers the device for good, so only a process of its own may. Its tensors are plain
`torch.Tensor`s with real strides and views, as a vendor's are. To plant a wrong kernel, put a function in
`KERNELS`; it gets the CPU's kernel and the arguments, which are CPU tensors over the device's memory.
"""

import warnings
from functools import partial
from types import SimpleNamespace

import torch
from torch import distributed as dist
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "npu"
KERNELS = {}  # by name, such as "native_layer_norm_backward"
MISSING = set()  # dtypes that the device cannot hold

aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These change or read a tensor's description and not its memory, so the CPU's code serves as it is.
_DESCRIBING = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_"}


def _over(storage, like, empty):
    """`empty` with the shape and strides of `like`, over that storage."""
    place = like.storage_offset(), like.shape, like.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU, empty, storage, *place)
    torch._C._set_conj(empty, like.is_conj())
    torch._C._set_neg(empty, like.is_neg())
    return empty


def _on_host(x):
    if isinstance(x, torch.device):
        return torch.device("cpu")
    if not isinstance(x, torch.Tensor) or x.device.type != NAME:
        return x
    return _over(x.untyped_storage().host, x, torch.empty(0, dtype=x.dtype))


def _device_storage(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    storage.host = host  # which keeps the memory alive
    return storage


def _on_device(x, into=None):
    if x.dtype in MISSING:
        raise TypeError(f"{NAME} has no {x.dtype}")
    empty = torch._C._acc.create_empty_tensor((0,), x.dtype) if into is None else into
    return _over(_device_storage(x.untyped_storage()), x, empty)


def _run(op, *args, **kwargs):
    name, given = op.overloadpacket.__name__, {}

    def lowered(x):
        host = _on_host(x)
        if isinstance(x, torch.Tensor):
            given[id(host)] = x, host
            # As on a GPU: a tensor that was left on the CPU is an error, unless it is a scalar or an index.
            if host is x and x.ndim and not name.startswith(("copy_", "index", "_index_put")):
                raise RuntimeError(f"{op} expected all tensors to be on {NAME}, and got one on {x.device}")
        return host

    def raised(host):
        if not isinstance(host, torch.Tensor):
            return host
        return given[id(host)][0] if id(host) in given else _on_device(host)

    args, kwargs = tree_map(lowered, (args, kwargs))
    result = KERNELS[name](op, *args, **kwargs) if name in KERNELS else op(*args, **kwargs)
    for x, host in given.values():
        if x is not host and (x.shape, x.data_ptr()) != (host.shape, host.data_ptr()):  # it was resized
            _on_device(host, into=x)
    return tree_map(raised, result)


def _fused(op, *args, **kwargs):
    """As strict about strides as CUDA's, in its words. In float32, as the CPU's SGD is wrong in 16 bits."""
    is_sgd = op.overloadpacket is aten._fused_sgd_
    lists = [each for each in args[: None if is_sgd else -1] if each]  # the last has the counts of steps

    def steps(x):
        return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]

    for together in zip(*lists, strict=True):
        if any(steps(x) != steps(torch.empty_like(together[0])) for x in together):
            raise RuntimeError(
                "Expected at::native::check_fast_path_restrictions( {params, grads}) to be true"
                if is_sgd
                else "params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout"
            )
    wide = tree_map(lambda x: x.to(torch.promote_types(x.dtype, torch.float32)), args)
    op(*wide, **kwargs)
    for x, new in zip(tree_leaves(args), tree_leaves(wide), strict=True):
        x.copy_(new)


def _lstm_cell(from_input, from_state, cell, input_bias, state_bias):
    enter, forget, new, leave = (from_input + input_bias + from_state + state_bias).chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(from_input, from_state, state, input_bias, state_bias):
    x, h = (from_input + input_bias).chunk(3, 1), (from_state + state_bias).chunk(3, 1)
    new = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return new + (x[1] + h[1]).sigmoid() * (state - new), state.new_empty(0)


def _to_copy(x, **options):
    """There is no pinned memory to copy through."""
    return aten._to_copy.default.redispatch(_CPU, x, **options | {"non_blocking": False})


def _resize(storage, size, resize=torch.UntypedStorage.resize_):
    """FSDP frees a storage and later asks for the same size again. With no hook for that, it stays."""
    return storage if storage.device.type == NAME and size <= storage.size() else resize(storage, size)


def _collective(op, *args, **kwargs):
    """The device's backend, `npuccl`, is gloo over its memory."""
    result = op(*tree_map(lambda x: _on_host(x) if torch.is_tensor(x) else x, args), **kwargs)
    return tree_map(lambda x: _on_device(x) if torch.is_tensor(x) else x, result)


def _register(kernels):
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for full in torch._C._dispatch_get_all_op_names():
        name, _, overload = full.removeprefix("aten::").partition(".")
        is_ours = name.startswith(("_foreach_", "convolution")) or name == "copy_"
        if not full.startswith("aten::") or not (is_ours or has(full, "CPU")):
            continue
        if has(full, "CompositeImplicitAutograd") or name == "_fused_sdp_choice":
            continue  # autograd sees the parts of these
        op = getattr(getattr(aten, name), overload or "default")
        kernels.impl(op, partial(op.redispatch, _CPU) if name in _DESCRIBING else partial(_run, op))


def _autocast(op, dtype, *args, **kwargs):
    def cast(x):
        is_cast = isinstance(x, torch.Tensor) and x.is_floating_point() and x.dtype != torch.float64
        return x.to(dtype or torch.get_autocast_dtype(NAME)) if is_cast else x

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        return op(*tree_map(cast, args), **tree_map(cast, kwargs))


def _register_autocast(kernels, others):
    others.fallback(torch.library.fallthrough_kernel)
    narrow = ("linear", "matmul", "conv1d", "conv2d", "conv3d", "scaled_dot_product_attention")
    wide = ("cross_entropy_loss", "mse_loss", "huber_loss", "binary_cross_entropy_with_logits")
    for name in (*narrow, *wide):
        op = getattr(aten, name).default
        kernels.impl(op, partial(_autocast, op, torch.float32 if name in wide else None))


MODULE = SimpleNamespace(
    is_available=lambda: True,
    is_initialized=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    get_device_name=lambda _: "Python over the CPU",
    get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    **{
        name: getattr(torch.cpu, name)
        for name in ("Event", "Stream", "current_stream", "stream", "synchronize")
    },
    manual_seed_all=lambda _: None,
    _is_in_bad_fork=lambda: False,
)
_setup_privateuseone_for_python_backend(NAME, MODULE)
DEVICE = torch.device(NAME, 0)
KERNELS |= dict.fromkeys(("_fused_sgd_", "_fused_adam_", "_fused_adamw_", "_fused_adagrad_"), _fused)

# A kernel is gone when its library is.
_kernels = torch.library.Library("aten", "IMPL", "PrivateUse1")
_composites = torch.library.Library("aten", "IMPL", "AutogradPrivateUse1")
_casts = [torch.library.Library(space, "IMPL", "AutocastPrivateUse1") for space in ("aten", "_")]
_collectives = torch.library.Library("c10d", "IMPL", "PrivateUse1")
_register(_kernels)
_kernels.impl("_to_copy", _to_copy)
_register_autocast(*_casts)
_composites.impl("_thnn_fused_lstm_cell", _lstm_cell)
_composites.impl("_thnn_fused_gru_cell", _gru_cell)
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # that these replace the kernels that call a backend written in C++
    for _name in (
        "allreduce_",
        "broadcast_",
        "scatter_",
        "allgather_",
        "_allgather_base_",
        "_reduce_scatter_base_",
    ):
        _collectives.impl(_name, partial(_collective, getattr(torch.ops.c10d, _name).default))
dist.Backend.register_backend("npuccl", dist.ProcessGroupGloo, devices=[NAME])
dist.Backend.backend_capability["gloo"].append(NAME)  # as for CUDA, and also without the coalesced all-gather
torch.UntypedStorage.resize_ = _resize
torch.serialization.register_package(
    0, lambda _: None, lambda host, place: _device_storage(host) if place.startswith(NAME) else None
)
