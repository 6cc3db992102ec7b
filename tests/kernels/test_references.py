"""References and properties that are not a single torch op, against the plainest statement of each."""

import itertools
import operator

import pytest
import torch

from benchmarks.mutation.mutants import contracts
from kernels import exchange, linear_recurrence, rnn, softmax_backward


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_linear_recurrence_is_the_loop():
    gate, x = torch.rand(2, 37), torch.randn(2, 37)
    states = [torch.zeros(2)]
    for t in range(37):
        states.append(gate[:, t] * states[-1] + x[:, t])
    torch.testing.assert_close(linear_recurrence.reference(gate, x), torch.stack(states[1:], -1))


def test_rnn_is_torchs():
    net, x, h0 = torch.nn.RNN(3, 5), torch.randn(7, 2, 3), torch.randn(2, 5)
    states = rnn.reference(x, h0, net.weight_ih_l0, net.weight_hh_l0, net.bias_ih_l0 + net.bias_hh_l0)
    torch.testing.assert_close(states, net(x, h0[None])[0])


def test_softmax_backward_is_autograds():
    x, grad = torch.randn(3, 9, requires_grad=True), torch.randn(3, 9)
    y = x.softmax(-1)
    torch.testing.assert_close(softmax_backward.reference(y, grad), torch.autograd.grad(y, x, grad)[0])


@pytest.mark.parametrize(("name", "op"), [("and", operator.and_), ("or", operator.or_), ("xor", operator.xor)])
def test_bitwise_scatter_is_the_loop(name, op):
    target, values = (torch.randint(-(2**63), 2**63 - 1, (n,)) for n in (5, 9))
    index, expected = torch.randint(5, (9,)), target.tolist()
    for slot, value in zip(index.tolist(), values.tolist(), strict=True):
        expected[slot] = op(expected[slot], value)
    assert contracts()[f"atomic_{name}"].reference(target, index, values).tolist() == expected


@pytest.mark.parametrize("compares", [False, True], ids=["xchg", "cas"])
@pytest.mark.parametrize("values", [(1, 2, 1, 0), (2, 1, 1, 2)])
def test_exactly_the_results_of_some_order_are_accepted(compares, values):
    expected, possible = (0, 1, 2, 1), set()
    for order in itertools.permutations(range(4)):
        held, found = 0, [0] * 4
        for lane in order:
            found[lane] = held
            held = values[lane] if not compares or held == expected[lane] else held
        possible.add((held, *found))
    accept = exchange.some_order_swaps if compares else exchange.some_order_exchanges
    inputs = list(map(torch.tensor, [[0], [0] * 4, *[expected] * compares, values]))
    results = itertools.product(range(3), repeat=5)
    assert {each for each in results if accept(torch.tensor(each).split([1, 4]), *inputs)} == possible
