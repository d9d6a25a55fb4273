"""Matrix products by the quickest kernel for their shape. Only fp32 on an AMD processor has a choice to make."""

import platform
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

_CPU_INFO = Path("/proc/cpuinfo")
# Windows has no such file, and names the maker with the processor.
_IS_AMD = "AuthenticAMD" in (_CPU_INFO.read_text(encoding="utf-8") if _CPU_INFO.exists() else platform.processor())
_HAS_BOTH_LIBRARIES = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
# torch's default, MKL, is tuned for Intel's processors, and is the quickest there.
_HAS_A_CHOICE = _HAS_BOTH_LIBRARIES and _IS_AMD
# On AMD's it leaves AVX-512 unused. oneDNN does not, but compiles for each shape.
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# With a narrower weight, that compiling costs more than it saves.
_WIDE = 192
_FEW_ROWS = 64


def has_a_choice(weight: Tensor) -> bool:
    suits = _HAS_A_CHOICE and min(weight.shape) >= _WIDE and weight.is_cpu and weight.dtype == torch.float32
    return suits and not torch.is_autocast_enabled("cpu")


def product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, for a weight that does not train."""
    if not has_a_choice(weight):
        return linear(rows, weight)
    return _Product.apply(rows, weight) if rows.requires_grad else _multiply(rows, weight)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(weight)
        return _multiply(rows, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _multiply(gradient, context.saved_tensors[0].T), None


def _multiply(rows: Tensor, weight: Tensor) -> Tensor:
    if 1 < len(rows) <= _FEW_ROWS:
        # In this order MKL reads the weight where it lies. In the usual one it first copies it.
        return (weight @ rows.contiguous().T).T.contiguous()
    if _HAS_AVX512 or len(rows) == 1:
        return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    return linear(rows, weight)
