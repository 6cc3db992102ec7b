"""A wrapper with the habits of code written on a GPU."""

import torch
import triton
import triton.language as tl

DEVICE = triton.runtime.driver.active.get_active_torch_device()
PROPERTIES = triton.runtime.driver.active.utils.get_device_properties(DEVICE.index)
IS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
NAME = torch.cuda.get_device_name(0)


@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128}, num_warps=2)], key=["n"])
@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def _multiply(a, b, out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        mask = None if EVEN else at < n
        tl.store(out + at, tl.load(a + at, mask) * tl.load(b + at, mask), mask)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        assert x.is_cuda and x.device == DEVICE and x.device.type == "cuda"
        y = torch.empty(x.shape, device=x.device)
        with torch.cuda.device(x.device.index):
            _multiply[(PROPERTIES["multiprocessor_count"],)](x, x, y, x.numel())
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        assert dy.is_cuda
        dx = torch.zeros(x.shape, device="cuda")
        programs = torch.cuda.get_device_properties(x.device).multi_processor_count
        _multiply[(programs,)](x * torch.tensor(2.0).cuda(), dy.to("cuda:0").contiguous(), dx, x.numel())
        torch.cuda.current_stream().synchronize()
        return dx
