"""The work that bench.py times. Each function builds its model and returns what to run."""

import os

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

DEVICE = os.environ.get("BENCH_DEVICE", "cpu")


def transformer():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    x, y = (torch.randn(8, 128, 256, device=DEVICE) for _ in range(2))
    return training(model, optimizer, x, lambda out: F.mse_loss(out, y), 1)


def mlp(steps=10, pause=None):
    model = nn.Sequential(
        nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    ).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    x, y = torch.randn(128, 784, device=DEVICE), torch.randint(10, (128,), device=DEVICE)
    return training(model, optimizer, x, lambda out: F.cross_entropy(out, y), steps, pause)


def long_mlp(steps=2000, pause=None):
    return mlp(steps, pause)


def small_model(steps=200, pause=None):
    layers = [x for _ in range(4) for x in (nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU())]
    model = nn.Sequential(*layers).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    x, y = (torch.randn(16, 32, device=DEVICE) for _ in range(2))
    return training(model, optimizer, x, lambda out: F.mse_loss(out, y), steps, pause)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(32, 64), nn.Linear(64, 64), nn.Linear(64, 10)

    def forward(self, x):
        h = F.relu(self.first(x))
        h = h + F.dropout(F.relu(self.second(h)), 0.1)
        return self.last(h)


def clipped(steps=200, pause=None):
    """A loop as people write it: with batches, clipping and a running loss."""
    model, inputs = Classifier().to(DEVICE), torch.randn(512, 32, device=DEVICE)
    optimizer, labels = torch.optim.Adam(model.parameters()), inputs[:, :10].argmax(1)

    def run(call=None):
        total = 0.0
        for step in range(steps):
            if pause and not step % 20:
                pause()
            chosen = torch.randint(512, (32,), device=DEVICE)
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs[chosen]), labels[chosen])
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            total += loss.item()

    return run


def rollouts(steps=10, pause=None):
    policy = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2)).to(DEVICE)
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-3)
    states, returns = torch.randn(64, 4, device=DEVICE), torch.randn(64, device=DEVICE)

    def run(call=None):
        for step in range(steps):
            if pause and not step % 20:
                pause()
            actions = []
            with torch.no_grad():
                for state in states:
                    actions.append(Categorical(logits=policy(state)).sample())
            chosen = Categorical(logits=policy(states)).log_prob(torch.stack(actions))
            loss = -(chosen * returns).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return run


def tiny_ops(repeats=1000):
    w = torch.full((8,), 0.5, device=DEVICE, requires_grad=True)

    def run(call=None):
        w.grad = None
        h = torch.ones(8, device=DEVICE)
        for _ in range(repeats):
            h = torch.tanh(h * w + 1)
        h.sum().backward()

    return run


def distilgpt2(batch=(4, 128), steps=1):
    from transformers import GPT2Config, GPT2LMHeadModel

    if os.environ.get("HF_HUB_OFFLINE"):  # the same layers, with random weights
        model = GPT2LMHeadModel(GPT2Config(n_layer=6))
    else:
        model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    model.train().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    ids = torch.randint(50257, batch, device=DEVICE)

    def loss_of(out):
        return F.cross_entropy(out.logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())

    return training(model, optimizer, ids, loss_of, steps)


def large_distilgpt2():
    return distilgpt2((16, 512), steps=20)


def training(model, optimizer, x, loss_of, steps, pause=None):
    def run(call=None):
        """`call` lets a tool that wraps the model run forward and backward its own way."""
        for step in range(steps):
            if pause and not step % 20:
                pause()
            optimizer.zero_grad()
            if call is None:
                out = model(x)
                loss = loss_of(out)
                loss.backward()
            else:
                call(model, x, loss_of)
            optimizer.step()

    return run
