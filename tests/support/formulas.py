"""The whole model, with every switch, as plain formulas in float64."""

import math

import torch


def layernorm(x, p, eps):
    deviation = (x.var(-1, correction=0, keepdim=True) + eps).sqrt()
    return (x - x.mean(-1, keepdim=True)) / deviation * p["weight"] + p["bias"]


def rmsnorm(x, p, eps):
    return x / ((x**2).mean(-1, keepdim=True) + eps).sqrt() * p["weight"]


NORM_FORMULAS = {
    "handrolled_layernorm": layernorm,
    "pytorch_layernorm": layernorm,
    "handrolled_rmsnorm": rmsnorm,
    "pytorch_rmsnorm": rmsnorm,
    "shifted_rmsnorm": lambda x, p, eps: rmsnorm(x, p, eps) + p["bias"],
    "dyt": lambda x, p, eps: p["weight"] * (p["alpha"] * x).tanh() + p["bias"],
    "derf": lambda x, p, eps: p["weight"] * (p["alpha"] * x + p["offset"]).erf() + p["bias"],
    "no_norm": lambda x, p, eps: x,
}
ACTIVATIONS = {
    "gelu": lambda x: x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()),
    "squared_relu": lambda x: x.clamp(min=0) ** 2,
    "swiglu": lambda x: (gate := x.chunk(2, -1)[0]) / (1 + (-gate).exp()) * x.chunk(2, -1)[1],
}


def rotated(x, base):
    """Each pair of channels as a complex number, turned in proportion to its position."""
    length, pairs = x.size(-2), x.size(-1) // 2
    angles = torch.outer(
        torch.arange(length).double(), base ** -(torch.arange(pairs).double() / pairs)
    )
    turned = torch.complex(*x.chunk(2, -1)) * (1j * angles).exp()
    return torch.cat([turned.real, turned.imag], -1)


def plain_logits(model, ids):
    c, w = model.config, {name: tensor.double() for name, tensor in model.state_dict().items()}

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def norm(x, name, formula=NORM_FORMULAS[c.norm_type]):
        own = {key.rpartition(".")[2]: v for key, v in w.items() if key.startswith(f"{name}.")}
        return formula(x, own, c.norm_eps)

    def attend(x, at):
        parts = linear(x, f"{at}.qkv").view(*ids.shape, 3, c.n_heads, -1)
        q, k, v = parts.permute(2, 0, 3, 1, 4)
        if c.qk_norm:
            q, k = norm(q, f"{at}.q_norm", rmsnorm), norm(k, f"{at}.k_norm", rmsnorm)
        if c.positions == "rotary":
            q, k = rotated(q, c.rotary_base), rotated(k, c.rotary_base)
        future = torch.full((ids.size(1),) * 2, -math.inf).triu(1)
        mixed = (q @ k.mT / math.sqrt(q.size(-1)) + future).softmax(-1) @ v
        return linear(mixed.transpose(1, 2).flatten(2), f"{at}.out")

    def feed(x, at):
        return linear(ACTIVATIONS[c.feed_forward](linear(x, f"{at}.up")), f"{at}.out")

    x = w["token_embedding.weight"][ids]
    if c.positions == "learned":
        x = x + w["position_embedding.weight"][: ids.size(1)]
    if c.norm_type in ("dyt", "derf"):
        x = x * w["embedding_scale.weight"]
    for at in (f"blocks.{layer}" for layer in range(c.n_layers)):
        for name, branch in (("attention", attend), ("feed_forward", feed)):
            update = branch(norm(x, f"{at}.{name}_norm"), f"{at}.{name}")
            x = x + (norm(update, f"{at}.after_{name}") if c.norm_placement == "peri" else update)
    logits = linear(norm(x, "final_norm"), "token_embedding" if c.tie_weights else "head")
    return c.logit_cap * (logits / c.logit_cap).tanh() if c.logit_cap else logits
