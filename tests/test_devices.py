"""Accelerators. The batched path for statistics also runs on the CPU, where CI can reach it."""

import pytest
import torch
from torch import nn

import gradmagic
from gradmagic.capture import measure

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(params=["cpu, batched", pytest.param("cuda", marks=needs_cuda)])
def device(request, monkeypatch):
    if request.param == "cuda":
        return "cuda"
    monkeypatch.setattr(measure, "IMMEDIATE_DEVICES", set())
    return "cpu"


def train(model, x, steps=4):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        out = model(x)
        out.square().mean().backward()
        optimizer.step()
    return out


def network(device, depth=3):
    torch.manual_seed(0)
    layers = [
        layer for _ in range(depth) for layer in (nn.Linear(8, 8), nn.Dropout(0.1), nn.GELU())
    ]
    return nn.Sequential(*layers).to(device), torch.randn(4, 8, device=device)


def test_results_and_norms_are_right(device):
    plain = network(device)
    train(*plain)
    model, x = network(device)
    with gradmagic.trace() as trace:
        out = train(model, x)
    assert torch.equal(model[0].weight, plain[0][0].weight)
    assert torch.equal(trace.grad("model[0].weight"), model[0].weight.grad)
    torch.testing.assert_close(trace.grad("train:out"), 2 * out.detach() / out.numel())
    row = next(row for row in trace.leaves if row.name == "model[0].weight")
    assert row.norm == pytest.approx(model[0].weight.grad.norm().item(), rel=1e-5)
    assert trace.findings == []
    assert all(kept.is_cpu for kept in trace._gradients().values())


@pytest.mark.parametrize(
    ("fault", "rule"),
    [
        (lambda w: (w - 1).log(), "nonfinite-forward"),
        (lambda w: (w - 1).sqrt(), "nonfinite-grad"),
        (lambda w: w.sign(), "zero-gradient"),
    ],
)
def test_faults_are_found(device, fault, rule):
    w = torch.ones(50, device=device, requires_grad=True)
    with gradmagic.trace() as trace:
        (fault(w) * 2).sum().backward()
    (finding,) = trace.findings
    assert finding.rule == rule and "lambda" in finding.location.source


def test_transfers_do_not_grow_with_the_ops(device, monkeypatch):
    def transfers(depth):
        model, x = network(device, depth)
        calls = []
        with monkeypatch.context() as patch, gradmagic.trace():
            for name in ("item", "tolist", "__bool__", "__float__", "__int__"):
                real = getattr(torch.Tensor, name)
                patch.setattr(
                    torch.Tensor, name, lambda self, real=real: calls.append(1) or real(self)
                )
            train(model, x)
        return len(calls)

    assert 0 < transfers(20) == transfers(2)


@needs_cuda
def test_a_trace_holds_no_device_memory():
    model, x = network("cuda")
    train(model, x)
    before = torch.cuda.memory_allocated()
    with gradmagic.trace() as trace:
        train(model, x)
    assert trace.leaves and torch.cuda.memory_allocated() == before
