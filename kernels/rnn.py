"""An Elman network, as `torch.nn.RNN`: `h[t] = tanh(x[t] @ w_ih.T + h[t - 1] @ w_hh.T + bias)`.

Sequences in a batch do not meet, so one program takes a few of them through every step, and there is one launch in
all. The state lives in the output, so the hidden size has no limit.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import verify

from .tiles import load_tile, store_tile

SEQUENCES, UNITS, DEPTH = 16, 32, 16


@triton.jit
def _add_product(total, x_ptr, w_ptr, rows, units, batch, hidden, depth, x_strides, w_strides, DEPTH: tl.constexpr):
    """`total + x[rows] @ w[units].T`"""
    for start in range(0, depth, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        x = load_tile(x_ptr, rows, inner, batch, depth, x_strides)
        w = load_tile(w_ptr, units, inner, hidden, depth, w_strides)
        total = tl.dot(x, tl.trans(w), total, input_precision="ieee")
    return total


@triton.jit
def _rnn_kernel(
    x_ptr, states_ptr, w_ih_ptr, w_hh_ptr, bias_ptr, steps, batch, inputs, hidden,
    x_step_stride, x_strides, states_step_stride, w_ih_strides, w_hh_strides, bias_stride,
    SEQUENCES: tl.constexpr, UNITS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * SEQUENCES + tl.arange(0, SEQUENCES)
    h_strides = (hidden, 1)
    for _ in range(steps):
        for start in range(0, hidden, UNITS):
            units = start + tl.arange(0, UNITS)
            bias = tl.load(bias_ptr + units.to(tl.int64) * bias_stride, mask=units < hidden)
            z = tl.zeros((SEQUENCES, UNITS), tl.float32)
            z = _add_product(z, x_ptr, w_ih_ptr, rows, units, batch, hidden, inputs, x_strides, w_ih_strides, DEPTH)
            z = _add_product(
                z, states_ptr, w_hh_ptr, rows, units, batch, hidden, hidden, h_strides, w_hh_strides, DEPTH
            )
            h = libdevice.tanh(z + bias[None, :])
            store_tile(states_ptr + states_step_stride, rows, units, batch, hidden, h_strides, h)
        tl.debug_barrier()  # the next step reads what other threads of this program have just stored
        x_ptr += x_step_stride
        states_ptr += states_step_stride


def reference(
    x: torch.Tensor, h0: torch.Tensor, w_ih: torch.Tensor, w_hh: torch.Tensor, bias: torch.Tensor
) -> torch.Tensor:
    states = [h0]
    for drive in x.float() @ w_ih.float().T + bias.float():
        states.append(torch.tanh(drive + states[-1].float() @ w_hh.float().T).to(x.dtype))
    return torch.stack(states)[1:]


@verify.kernel(
    reference=reference,
    signature="t b i, b h, h i, h h, h -> t b h",
    # Scaled as in a trained network. With a larger gain the recurrence is chaotic, and rounding decides the result.
    operands={"w_hh": verify.Operand(min=-2, max=2, prepare=lambda w: w / max(len(w), 1) ** 0.5)},
)
def rnn(x: torch.Tensor, h0: torch.Tensor, w_ih: torch.Tensor, w_hh: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """The state after each step."""
    (steps, batch, inputs), hidden = x.shape, len(bias)
    shapes = [list(each.shape) for each in (h0, w_ih, w_hh)]
    if shapes != [[batch, hidden], [hidden, inputs], [hidden, hidden]]:
        raise ValueError(f"h0, w_ih and w_hh are {shapes}, for x of {list(x.shape)} and {hidden} hidden units")
    states = x.new_empty(steps + 1, batch, hidden)
    states[0] = h0.detach()
    _rnn_kernel[(triton.cdiv(batch, SEQUENCES),)](
        x, states, w_ih, w_hh, bias, steps, batch, inputs, hidden,
        x.stride(0), x.stride()[1:], states.stride(0), w_ih.stride(), w_hh.stride(), bias.stride(0),
        SEQUENCES, UNITS, DEPTH, num_stages=1,
    )  # fmt: skip
    return states[1:]
