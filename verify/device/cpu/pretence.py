"""Makes torch look as if its CPU tensors were on an H100, so that wrappers written for a GPU run as they are.

Functions are replaced rather than intercepted by a torch mode, because modes are off inside a custom `backward`.
torch, Triton and the harness itself are told the truth: they would otherwise go looking for the card.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from verify.device.cpu import specification as card
from verify.device.patches import all_replaced
from verify.device.cpu.streams import Event, Stream

CUDA, _CPU = torch.device("cuda", 0), torch.device("cpu")
_TOLD_THE_TRUTH = frozenset({"torch", "triton", "verify"})
_FACTORIES = """arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_permuted empty_strided eye
    full full_like hamming_window hann_window kaiser_window linspace logspace normal ones ones_like rand rand_like
    randint randint_like randn randn_like randperm scalar_tensor sparse_coo_tensor tensor tril_indices triu_indices
    zeros zeros_like""".split()
_METHODS = "new_empty new_empty_strided new_full new_ones new_tensor new_zeros to".split()
_PROPERTIES = SimpleNamespace(
    name=card.CARD_NAME,
    major=card.CAPABILITY[0],
    minor=card.CAPABILITY[1],
    multi_processor_count=card.MULTIPROCESSORS,
    total_memory=card.MEMORY_BYTES,
    L2_cache_size=card.L2_BYTES,
    warp_size=32,
    regs_per_multiprocessor=card.REGISTERS,
    max_threads_per_block=card.MAX_THREADS,
    max_threads_per_multi_processor=card.THREADS_PER_MULTIPROCESSOR,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=card.MAX_SHARED_BYTES,
    shared_memory_per_multiprocessor=card.SHARED_BYTES_PER_MULTIPROCESSOR,
    gcnArchName=card.CARD_NAME,
    is_integrated=0,
    is_multi_gpu_board=0,
)
_ANSWERS: dict[str, Any] = {
    "is_available": True,
    "is_initialized": True,
    "is_bf16_supported": True,
    "is_tf32_supported": True,
    "is_current_stream_capturing": False,
    "device_count": 1,
    "current_device": 0,
    "get_device_name": card.CARD_NAME,
    "get_device_capability": card.CAPABILITY,
    "get_device_properties": _PROPERTIES,
    "get_arch_list": ["sm_90"],
    "mem_get_info": (card.MEMORY_BYTES, card.MEMORY_BYTES),
    **dict.fromkeys(("current_stream", "default_stream"), Stream()),
    **dict.fromkeys(("device", "device_of", "stream"), nullcontext()),
    **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"), 0),
    **dict.fromkeys(("init", "set_device", "set_stream", "synchronize", "empty_cache", "reset_peak_memory_stats")),
}

_active = False
_known_by_address: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def _deceiving() -> bool:
    """Whether the code that called our caller is to be told of a GPU."""
    return _active and sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] not in _TOLD_THE_TRUTH


def _on_cpu(device: Any) -> Any:
    is_cuda = device.type == "cuda" if isinstance(device, torch.device) else str(device).startswith("cuda")
    return _CPU if is_cuda or type(device) is int else device


def _redirected(function: Callable[..., Any], device_position: int | None = None) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _active:  # a module imported under the device may keep this wrapper for good
            if "device" in kwargs:
                kwargs["device"] = _on_cpu(kwargs["device"])
            if device_position is not None and isinstance((*args, None)[device_position], str | int | torch.device):
                args = (*args[:device_position], _on_cpu(args[device_position]), *args[device_position + 1 :])
            kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)

    return wrapper


def _answering(real: Callable[..., Any], answer: Any, everyone: bool) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return answer if (_active if everyone else _deceiving()) else real(*args, **kwargs)

    return wrapper


def _tensor_property(name: str, answer: Any) -> property:
    real = getattr(torch._C.TensorBase, name).__get__
    return property(lambda tensor: answer if _deceiving() and tensor.is_cpu else real(tensor))


def _get_device(tensor: torch.Tensor) -> int:
    return 0 if _deceiving() else torch._C.TensorBase.get_device(tensor)


def _data_ptr(tensor: torch.Tensor) -> int:
    if _deceiving() and tensor.is_cpu:
        # A view made just for its address dies at once, so keep the tensor that it looks into.
        whole = tensor if tensor._base is None else tensor._base
        _known_by_address[id(whole)] = whole
    return torch._C.TensorBase.data_ptr(tensor)


def tensors_known_by_address() -> list[torch.Tensor]:
    """Tensors whose address a wrapper has taken. A kernel may reach these through a table of pointers."""
    return list(_known_by_address.values())


class _GeneratorType(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch._C.Generator)

    def __call__(cls, device: Any = "cpu") -> torch.Generator:
        return torch._C.Generator(_on_cpu(device) if _active else device)


@functools.cache
def _replacements() -> list[tuple[Any, str, Any]]:
    tensor = torch.Tensor
    # torch asks these before it calls into CUDA itself.
    guarded = ("is_available", "is_initialized", "device_count")
    return [
        *((torch, name, _redirected(getattr(torch, name))) for name in _FACTORIES),
        *((torch.fft, name, _redirected(getattr(torch.fft, name))) for name in ("fftfreq", "rfftfreq")),
        *((tensor, name, _redirected(getattr(tensor, name), 1 if name == "to" else None)) for name in _METHODS),
        *(
            (torch.cuda, name, _answering(getattr(torch.cuda, name), answer, name not in guarded))
            for name, answer in _ANSWERS.items()
        ),
        (torch, "set_default_device", _redirected(torch.set_default_device, 0)),
        (torch, "Generator", _GeneratorType("Generator", (), {})),
        (torch.cuda, "Stream", Stream),
        (torch.cuda, "Event", Event),
        (torch.version, "cuda", torch.version.cuda or "12.8"),
        (tensor, "cuda", lambda self, *args, **kwargs: self),
        (tensor, "pin_memory", lambda self, *args, **kwargs: self),
        (tensor, "record_stream", lambda self, stream: None),
        (tensor, "is_cuda", _tensor_property("is_cuda", True)),
        (tensor, "device", _tensor_property("device", CUDA)),
        (tensor, "get_device", _get_device),
        (tensor, "data_ptr", _data_ptr),
    ]


@contextmanager
def cuda_pretended() -> Iterator[None]:
    global _active
    with all_replaced(_replacements()):
        _active = True
        try:
            yield
        finally:
            _active = False
