"""Plugins that use the whole interface, and some that go round it."""

# It carries a list that grows, runs the core's layers unevenly, reads out a learned mean, and reports from a block.
UNEVEN = """
import torch
from pipeline.extend import *


class Reporting(Block):
    def forward(self, x, inputs, modulation):
        y = super().forward(x, inputs, modulation)
        add_loss("movement", (y - x).square().mean(-1), 0.5)
        log_value("size", y.norm(dim=-1))
        return y


@VARIANTS.add("uneven")
class Uneven(Variant):
    block = Reporting
    declared_options = {"reach": 3}

    def __init__(self, config):
        super().__init__(config)
        self.share = torch.nn.Parameter(torch.zeros(1))

    @classmethod
    def attention_of(cls, config, layer):
        return LayerAttention(config.options["reach"] if layer % 2 else None, 10.0 ** (layer + 1))

    def first_carry(self, state):
        return {"seen": [state.anchor.transpose(0, 1)]}

    def loop(self, x, state, core):
        y = core(x, [0]) if state.loop % 2 == 0 else core(0.5 * (core(x) + x), [1])
        return y, {"seen": [*state.carry["seen"], y.transpose(0, 1)]}

    def coda_input(self, hidden, state):
        return hidden + self.share * torch.stack(state.carry["seen"]).mean(0).transpose(0, 1)
"""
UNEVEN_PASSES = [[0], [0, 1, 1]]

# Experts as people write them first: the shapes depend on the routing.
ROUTED = """
import torch
from pipeline.extend import *


class Routed(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.router = Linear(config.hidden_size, 4, 0.02)
        self.experts = torch.nn.ModuleList(MLP(config) for _ in range(4))

    def forward(self, x):
        weights, picks = self.router(x).softmax(-1).max(-1)
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            y[picks == number] = expert(x[picks == number]).to(y.dtype)
        return y * weights[..., None]


@EXTENSIONS.add("routed")
class Routing(Extension):
    def attach(self, model):
        for block in model.core:
            block.mlp = Routed(model.config)
"""

_STATEFUL = """
import torch
from pipeline.extend import *

KEPT = {{}}


@VARIANTS.add("stateful")
class Stateful(Variant):
    def __init__(self, config):
        super().__init__(config)
        self.gate = torch.nn.Parameter(torch.zeros(1))

    def first_carry(self, state):
        return []

    def loop(self, x, state, core):
        {}
        return core(x) + self.gate * earlier
"""
HIDDEN_STATE = {
    "on the module": "earlier = self.last if state.loop else x; self.last = x",
    "in a global": "KEPT[state.loop] = x; earlier = KEPT[0]",
    "in its carry, in place": "state.carry.append(x); earlier = sum(state.carry)",
}
HIDDEN_STATE["in a list, with a weight for each"] = (
    "KEPT[0] = [*KEPT[0], x] if state.loop else [x]; earlier = torch.stack(KEPT[0], -1) @ torch.ones(state.loop + 1)"
)
HIDDEN_STATE = {name: _STATEFUL.format(line) for name, line in HIDDEN_STATE.items()}
UNREAD_STATE = _STATEFUL.format("self.last = earlier = x")

# Its attention is written out, with a constant that it keeps, and knows nothing of windows.
OWN_ATTENTION = """
import functools
import torch
from pipeline.extend import *

GIVEN = {}


@functools.cache
def projector(width):
    return torch.eye(width)[:, :4] @ torch.eye(width)[:4]


class Own(Block):
    def forward(self, x, inputs, modulation):
        x = x + 0.1 * GIVEN.get("input", x)
        return x + self.mlp((x @ x.mT).tril().tanh() @ x @ projector(x.shape[-1]))


@VARIANTS.add("dory")
class Mine(Variant):
    block = Own

    def loop(self, x, state, core):
        GIVEN["input"] = x
        return core(x)
"""
