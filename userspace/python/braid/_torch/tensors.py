"""Checks tensors, and gives the native library flat memory for them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from braid._native import _Reduction, _Span

_T = TypeVar("_T")

CPU = torch.device("cpu")

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_INTEGERS = ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
TYPE_NAMES = {getattr(torch, name): name for name in (*_FLOATS, *_INTEGERS, "complex64", "complex128")}
# By number, since hashing and comparing one of torch's enums are each a call into C++.
_REDUCTION_NAMES = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}
_SUM = dist.ReduceOp(dist.ReduceOp.SUM)
_BITWISE = ("BAND", "BOR", "BXOR")
_MEANINGLESS = {
    *((getattr(torch, name), op) for name in _FLOATS for op in _BITWISE),
    *((dtype, op) for dtype in (torch.complex64, torch.complex128) for op in (*_BITWISE, "MIN", "MAX")),
}
# A subclass may be a wrapper with no memory of its own.
_PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)
_ALL_MEMORY = (1, 2**63)


def type_name(tensor: torch.Tensor) -> str:
    return TYPE_NAMES.get(tensor.dtype) or str(tensor.dtype).removeprefix("torch.")


def reduction(opts: Any, tensor: torch.Tensor) -> _Reduction:
    dtype, op = tensor.dtype, opts.reduceOp if opts else _SUM
    if dtype not in TYPE_NAMES:
        raise ValueError(f"braid cannot reduce {dtype}; convert the tensor, for example to torch.float32")
    name = _REDUCTION_NAMES[op.op.value]
    if (dtype, name) in _MEANINGLESS:
        raise ValueError(f"braid cannot reduce {dtype} by {name}; use another operation or type")
    return name, float(op.__getstate__()[1]) if name == "PREMUL_SUM" else 1.0


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def is_flat(tensor: torch.Tensor) -> bool:
    """Whether its memory is its values, in order."""
    return type(tensor) in _PLAIN_CLASSES and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the native library can take it as it is."""
    return tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested and is_flat(tensor)


def only(tensors: Sequence[_T]) -> _T:
    if len(tensors) != 1:
        raise ValueError(f"braid takes one tensor from each process, not {len(tensors)}; run a process for each device")
    return tensors[0]


def check_together(tensors: Sequence[torch.Tensor]) -> None:
    """Checks the tensors of one operation."""
    first = tensors[0]
    device, dtype = first.device, first.dtype
    if (kind := device.type) not in ("cpu", "cuda"):
        raise ValueError(f"braid takes CPU and CUDA tensors, not {kind}")
    for tensor in tensors:
        if not is_dense(tensor):
            raise ValueError("only all_reduce takes a tensor that is not dense, in COO layout; call to_dense() first")
        if tensor is not first and (tensor.device != device or tensor.dtype != dtype):
            raise ValueError(f"one operation got both {dtype} on {device} and {tensor.dtype} on {tensor.device}")


def cut(memory: list[_Span], lengths: list[int] | None) -> list[_Span]:
    """With `lengths`, there is one span, which they divide."""
    return list(zip(accumulate(lengths, initial=memory[0][0]), lengths, strict=False)) if lengths else memory


def spans(tensors: list[torch.Tensor], lengths: list[int] | None) -> list[_Span]:
    return cut([(tensor.data_ptr(), tensor.nbytes) for tensor in tensors], lengths) if tensors else []


def footprints(tensors: list[torch.Tensor]) -> list[_Span]:
    """Memory that holds all of the tensors, however they are laid out."""
    if not all(type(tensor) in _PLAIN_CLASSES and is_dense(tensor) for tensor in tensors):
        return [_ALL_MEMORY]
    held = [tensor if is_flat(tensor) else tensor.untyped_storage() for tensor in tensors]
    return [(it.data_ptr(), it.nbytes() if callable(it.nbytes) else it.nbytes) for it in held if it.data_ptr()]


class Stage:
    """Flat memory on one device for one operation: a tensor's own where that will do, and otherwise a copy."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Storages and not tensors, since a tensor can be given other memory while the operation runs.
        self._kept: list[torch.UntypedStorage] = []
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def read(self, tensor: torch.Tensor) -> _Span:
        return self._span(tensor, is_read=True, is_written=False)

    def write(self, tensor: torch.Tensor) -> _Span:
        return self._span(tensor, is_read=False, is_written=True)

    def update(self, tensor: torch.Tensor) -> _Span:
        return self._span(tensor, is_read=True, is_written=True)

    def _span(self, tensor: torch.Tensor, is_read: bool, is_written: bool) -> _Span:
        flat = tensor
        if tensor.device != self._device or not is_flat(tensor):
            flat = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device)
            if is_read:
                overwrite(flat, tensor)
            if is_written:
                self._copies.append((tensor, flat))
        self._kept.append(flat.untyped_storage())
        return flat.data_ptr(), flat.nbytes

    def has_copies(self) -> bool:
        return bool(self._copies)

    def store(self) -> None:
        """Once the operation has succeeded, puts the copies' values where they belong."""
        for tensor, flat in self._copies:
            overwrite(tensor, flat)


def overwrite(target: torch.Tensor, source: torch.Tensor) -> None:
    """A copy that autograd does not see. The caller's mode is per thread, and so unknown to the worker."""
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(source)
