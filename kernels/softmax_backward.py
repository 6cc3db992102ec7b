"""The backward pass of softmax, from its result `y` and the gradient of that result."""

import torch
import triton
import triton.language as tl

import verify

from .rows import as_rows, block_for, load_block


@triton.jit
def _softmax_backward_kernel(
    y_ptr, grad_ptr, out_ptr, n, y_row_stride, y_col_stride, grad_row_stride, grad_col_stride, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    y_ptr += row * y_row_stride
    grad_ptr += row * grad_row_stride
    products = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        products += load_block(y_ptr, cols, n, y_col_stride, 0.0) * load_block(grad_ptr, cols, n, grad_col_stride, 0.0)
    mean_grad = tl.sum(products)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        y = load_block(y_ptr, cols, n, y_col_stride, 0.0)
        grad = load_block(grad_ptr, cols, n, grad_col_stride, 0.0)
        tl.store(out_ptr + row * n + cols, y * (grad - mean_grad), mask=cols < n)


def reference(y: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    mean_grad = (y.float() * grad.float()).sum(-1, keepdim=True)
    return (y.float() * (grad.float() - mean_grad)).to(y.dtype)


@verify.kernel(
    reference=reference,
    signature="... n, ... n -> ... n",
    operands={"y": verify.Operand(prepare=lambda x: x.softmax(-1))},
)
def softmax_backward(y: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    if y.shape != grad.shape:
        raise ValueError(f"y is {list(y.shape)} and its gradient is {list(grad.shape)}")
    y_rows, grad_rows, out = as_rows(y), as_rows(grad), y.new_empty(y.shape)
    m, n = y_rows.shape
    _softmax_backward_kernel[(m,)](y_rows, grad_rows, out, n, *y_rows.stride(), *grad_rows.stride(), block_for(n))
    return out
