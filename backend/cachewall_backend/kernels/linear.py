"""Matrix products. Decoding is bound by reading the weights, so on a CPU they are packed into 16 bits."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

Linear = Callable[[Tensor], Tensor]

_FP16_MAX = torch.finfo(torch.float16).max


def make_linear(weight: Tensor, dtype: torch.dtype, device: torch.device) -> Linear:
    if device.type == "cpu" and _can_pack(weight):
        # fbgemm widens the weights again in registers: the arithmetic stays fp32.
        packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), None)
        product = torch.ops.quantized.linear_dynamic_fp16.default.op
        return lambda x: product(x, packed)
    dense = weight.to(device, dtype)
    return lambda x: linear(x, dense)


def _can_pack(weight: Tensor) -> bool:
    """fbgemm exists on x86 with AVX2 only, and would clip a weight beyond the range of fp16."""
    return (
        torch.backends.quantized.engine in ("x86", "fbgemm")
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and float(weight.abs().max()) <= _FP16_MAX
    )
