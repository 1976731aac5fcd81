"""The method's equations in fp64, for one sequence. They share no code with the model, only its tensors by name."""

import math

import torch


def logits(model, ids, loops, noise=None, steps=None):
    """`noise` is the standard (for Huginn, truncated) normal draw; `steps` are LoopFormer's Δ, by default even."""
    net = _Net(model)
    if model.config.variant == "loopformer":
        final = _loopformer(net, ids, steps or [1 / loops] * loops)
    elif model.config.variant == "huginn":
        final = _huginn(net, ids, loops, noise.double())
    else:
        final = _standard(net, ids, loops, noise)
    return final @ net.w["embed_tokens.weight" if model.config.tie_word_embeddings else "lm_head.weight"].T


def _standard(net, ids, loops, noise):
    config, w = net.config, net.w
    h0 = w["embed_tokens.weight"][ids]
    for layer in net.layers("prelude"):
        h0 = net.block(layer, h0)
    h = [h0 if noise is None else h0 + config.state_noise * noise]
    injected = h[0] if config.noise_in_injection else h0

    def initial(state):
        match config.initial:
            case "scalar":
                return state + w["initial.alpha"] * injected
            case "channel":
                return w["initial.a"] * state + w["initial.b"] * injected
            case "residual_channel":
                return (1 + w["initial.delta_a"]) * state + w["initial.b"] * injected
            case "dense":
                return state @ w["initial.w_h"].T + injected @ w["initial.w_0"].T
            case "parcae":
                step = torch.log(1 + w["initial.dt_bias"].exp())
                driven = net.norm("initial.norm", injected) @ w["initial.B"].T
                return torch.exp(-step * w["initial.A_log"].exp()) * state + step * driven
        return state

    scale = 1 / config.shape.loops if config.residual_scale == "inverse_k" else config.residual_scale
    is_normed = config.loop_norm or config.variant == "ouro"
    for loop in range(loops):
        history = 0
        for j in range(1, min(config.history_window, max(loop - 1, 0)) + 1 if config.history != "none" else 0):
            b, difference = w[f"history.lags.{j - 1}"], h[loop - j] - h[loop]
            history = history + (difference @ b.T if config.history == "dense" else b * difference)
        x = initial(h[loop]) + history if config.injection_order == "parallel" else initial(h[loop] + history)

        t, dt, pi = loop / loops, 1 / loops, math.pi
        psi = [t, dt, t**2, dt**2, t * dt, math.sin(pi * t), math.cos(pi * t) - 1, math.sin(2 * pi * t)]
        psi = torch.tensor(psi, dtype=torch.float64)
        y = x
        for k, layer in enumerate(net.layers("core")):
            if config.time == "branch_gate":
                y = net.block(layer, y, scale * (1 + w["time.q"][k] @ psi))
            elif config.time == "adaln":
                y = net.block(layer, y, scale * (1 + w["time.gate"][k] @ psi), w["time.scale"][k] @ psi)
            else:
                y = net.block(layer, y, (scale, scale))
        if config.variant == "loop_lora":
            own = f"variant.adapters.{min(loop, config.shape.loops - 1)}"
            y = y + x @ w[f"{own}.0.weight"].T @ w[f"{own}.1.weight"].T
        if "loop_mix" in config.extensions and loop:
            y = (1 - w["loop_mix.weight"]) * h[loop] + w["loop_mix.weight"] * y
        if config.time == "loop_gate":
            base = h[loop] if config.loop_gate_base == "state" else x
            y = base + (1 + w["time.q"] @ psi) * (y - base)
        h.append(net.norm("norm", y) if is_normed else y)

    x = h[-1]
    for layer in net.layers("coda"):
        x = net.block(layer, x)
    return x if is_normed and not config.shape.coda else net.norm("norm", x)


def _loopformer(net, ids, steps):
    omega = torch.tensor([10000 ** (-k / 128) for k in range(128)], dtype=torch.float64)

    def embedding(name, u):
        phi = torch.cat([torch.cos(u * omega), torch.sin(u * omega)])
        return net.linear(f"{name}.output", _silu(net.linear(f"{name}.input", phi, bias=True)), bias=True)

    x = net.w["embed_tokens.weight"][ids]
    for i, step in enumerate(steps):
        c = embedding("time.embed_time", sum(steps[:i])) + embedding("time.embed_step", step)
        for k, layer in enumerate(net.layers("core")):
            g_a, g_m, s_a, s_m = net.linear(f"time.maps.{k}", _silu(c), bias=True).chunk(4)
            x = x + g_a * net.attention(layer, (1 + s_a) * net.rms(x))
            x = x + g_m * net.mlp(layer, (1 + s_m) * net.rms(x))
    return net.norm("norm", x)


def _huginn(net, ids, loops, noise):
    def run(part, x):
        for layer in net.layers(part):
            attended = net.attention(layer, net.norm(f"{layer}.input_layernorm", x), qk_bias=True)
            x = net.norm(f"{layer}.attention_output_layernorm", x + attended)
            mixed = net.mlp(layer, net.norm(f"{layer}.post_attention_layernorm", x))
            x = net.norm(f"{layer}.mlp_output_layernorm", x + mixed)
        return x

    d = net.config.hidden_size
    e = run("prelude", math.sqrt(d) * net.w["embed_tokens.weight"][ids])
    s = math.sqrt(d) * math.sqrt(2 / (5 * d)) * noise
    for _ in range(loops):
        s = run("core", torch.cat([s, e], -1) @ net.w["initial.weight"].T)
    return net.norm("norm", run("coda", net.norm("norm", s)))


def _silu(x):
    return x / (1 + torch.exp(-x))


class _Net:
    def __init__(self, model):
        self.config = model.config
        self.w = {name: parameter.double() for name, parameter in model.named_parameters()}

    def layers(self, part):
        return [f"{part}.{n}" for n in range(getattr(self.config.shape, part))]

    def linear(self, name, x, bias=False):
        return x @ self.w[f"{name}.weight"].T + (self.w[f"{name}.bias"] if bias else 0)

    def rms(self, x):
        return x / torch.sqrt((x**2).mean(-1, keepdim=True) + self.config.rms_norm_eps)

    def norm(self, name, x):
        return self.rms(x) * self.w[f"{name}.weight"]

    def block(self, layer, x, g=(1, 1), s=(0, 0)):
        branches = {"input_layernorm": self.attention, "post_attention_layernorm": self.mlp}
        for k, (norm, branch) in enumerate(branches.items()):
            update = branch(layer, (1 + s[k]) * self.norm(f"{layer}.{norm}", x))
            x = x + g[k] * (self.norm(f"{layer}.{norm}_2", update) if self.config.variant == "ouro" else update)
        return x

    def mlp(self, layer, x):
        gate, up = self.linear(f"{layer}.mlp.gate_proj", x), self.linear(f"{layer}.mlp.up_proj", x)
        return self.linear(f"{layer}.mlp.down_proj", _silu(gate) * up)

    def attention(self, layer, x, qk_bias=False):
        name, length, size = f"{layer}.self_attn", len(x), self.config.head_dim
        q, k, v = (self.linear(f"{name}.{p}_proj", x, qk_bias and p != "v").view(length, -1, size) for p in "qkv")
        if self.config.family == "qwen":
            q, k = self.norm(f"{name}.q_norm", q), self.norm(f"{name}.k_norm", k)
        group = torch.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
        scores = torch.einsum("ihd,jhd->hij", self.rope(q), self.rope(k)[:, group]) / math.sqrt(size)
        weights = (scores + torch.full((length, length), -math.inf).triu(1)).softmax(-1)
        return self.linear(f"{name}.o_proj", torch.einsum("hij,jhd->ihd", weights, v[:, group]).reshape(length, -1))

    def rope(self, heads):
        half = heads.shape[-1] // 2
        rates = torch.tensor([self.rate(pair / half) for pair in range(half)], dtype=torch.float64)
        angles = torch.arange(len(heads))[:, None, None] * rates
        turned = torch.complex(heads[..., :half], heads[..., half:]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1)

    def rate(self, exponent):
        if self.config.variant == "huginn":
            return 50_000**-exponent
        if self.config.family == "qwen":
            return 1_000_000**-exponent
        rate = 500_000**-exponent
        wavelength = 2 * math.pi / rate
        if wavelength < 8192 / 4:
            return rate
        if wavelength > 8192:
            return rate / 8
        smooth = (8192 / wavelength - 1) / (4 - 1)
        return (1 - smooth) * rate / 8 + smooth * rate
