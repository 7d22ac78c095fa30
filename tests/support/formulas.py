"""The whole model, with every switch, as plain formulas in float64."""

import math

import torch


def layernorm(x, p, eps):
    deviation = (x.var(-1, correction=0, keepdim=True) + eps).sqrt()
    return (x - x.mean(-1, keepdim=True)) / deviation * p["weight"] + p["bias"]


def rmsnorm(x, p, eps):
    return x / ((x**2).mean(-1, keepdim=True) + eps).sqrt() * p["weight"]


def group_norm(x, p, eps, groups=4):
    plain = {"weight": 1, "bias": 0}
    pieces = [layernorm(piece, plain, eps) for piece in x.chunk(groups, -1)]
    return torch.cat(pieces, -1) * p["weight"] + p["bias"]


def gelu(x):
    return x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())


CAPS = {
    "tanh": lambda z, cap: cap * (z / cap).tanh(),
    "algebraic": lambda z, cap: cap * z / (z**2 + cap**2).sqrt(),
}
NORM_FORMULAS = {
    "group_norm": group_norm,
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
    "gelu": gelu,
    "handrolled_gelu": gelu,
    "squared_relu": lambda x: x.clamp(min=0) ** 2,
    "swiglu": lambda x: (gate := x.chunk(2, -1)[0]) / (1 + (-gate).exp()) * x.chunk(2, -1)[1],
}


def rotated(x, base, fraction=1):
    """Each pair of channels as a complex number, turned in proportion to its position."""
    length, pairs = x.size(-2), x.size(-1) // 2
    turning = int(fraction * pairs)
    rates = [base ** -(j / turning) if j < turning else 0 for j in range(pairs)]
    angles = torch.outer(torch.arange(length).double(), torch.tensor(rates, dtype=torch.float64))
    turned = torch.complex(*x.chunk(2, -1)) * (1j * angles).exp()
    return torch.cat([turned.real, turned.imag], -1)


def mixture(x, w, at, experts=6, active=2, balance=0.005):
    """Every expert computes every token. Returns the result and the balance loss."""
    logits = x @ w[f"{at}.router.weight"].T
    is_chosen = logits >= logits.sort(-1, descending=True).values[..., active - 1, None]
    gates = logits.masked_fill(~is_chosen, -math.inf).softmax(-1)

    def linear(x, name, e):
        bias = w[f"{at}.{name}.bias"].chunk(experts)[e] if f"{at}.{name}.bias" in w else 0
        return x @ w[f"{at}.{name}.weight"].chunk(experts)[e].T + bias

    result = sum(
        gates[..., e, None] * linear(gelu(linear(x, "up", e)), "out", e) for e in range(experts)
    )
    f, p = is_chosen.double().mean((0, 1)), logits.softmax(-1).mean((0, 1))
    return result, balance * experts * (f * p).sum()


def plain_logits(model, ids):
    weights = {name: tensor.double() for name, tensor in model.state_dict().items()}
    return plain_model(model.config, weights, ids)[0]


def plain_model(c, w, ids):
    """The logits, and what is added to the loss."""
    added, values = [], []

    def linear(x, name):
        if f"{name}.1.weight" in w:
            return linear(linear(x, f"{name}.0"), f"{name}.1")
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def norm(x, name):
        own = {key.rpartition(".")[2]: v for key, v in w.items() if key.startswith(f"{name}.")}
        return NORM_FORMULAS[c.norm_type](x, own, c.norm_eps, **c.norm_type.options)

    def attend(x, at):
        size = c.emb_dim // c.n_heads
        names = ["qkv"] if f"{at}.qkv.weight" in w else ["q", "kv"]
        heads = torch.cat([linear(x, f"{at}.{n}") for n in names], -1).unflatten(-1, (-1, size))
        shared = c.n_kv_heads or c.n_heads
        q, k, v = heads.transpose(1, 2).split([c.n_heads, shared, shared], 1)
        if c.qk_norm:
            q = rmsnorm(q, {"weight": w.get(f"{at}.q_norm.weight", 1)}, c.norm_eps)
            k = rmsnorm(k, {"weight": w.get(f"{at}.k_norm.weight", 1)}, c.norm_eps)
        if c.positions == "rotary":
            q, k = (rotated(part, c.rotary_base, **c.positions.options) for part in (q, k))
        values.append(v)
        if c.attention.options.get("value_residual"):
            share = w.get(f"{at}.first_share", 0.5)
            v = (1 - share) * v + share * values[0]
        own = [head * shared // c.n_heads for head in range(c.n_heads)]
        future = torch.full((ids.size(1),) * 2, -math.inf).triu(1)
        scores = q @ k[:, own].mT * c.attention.options.get("scale", size**-0.5)
        mixed = (scores + future).softmax(-1) @ v[:, own]
        return linear(mixed.transpose(1, 2).flatten(2), f"{at}.out")

    def feed(x, at):
        if c.feed_forward == "mixture":
            result, loss = mixture(x, w, at, **c.feed_forward.options)
            added.append(loss)
            return result
        return linear(ACTIVATIONS[c.feed_forward](linear(x, f"{at}.up")), f"{at}.out")

    if c.embedding == "low_rank":
        x = linear(w["token_embedding.0.weight"][ids], "token_embedding.1")
    else:
        x = w["token_embedding.weight"][ids]
    if c.positions == "learned":
        x = x + w["position_embedding.weight"][: ids.size(1)]
    if c.norm_type in ("dyt", "derf"):
        x = x * w["embedding_scale.weight"]
    x = start = norm(x, "embedding_norm") if c.embedding_norm else x
    for at in (f"blocks.{layer}" for layer in range(c.n_layers)):
        if c.block.options.get("shortcut"):
            x = w[f"{at}.shortcut"][0] * x + w[f"{at}.shortcut"][1] * start
        for name, branch in (("attention", attend), ("feed_forward", feed)):
            update = branch(norm(x, f"{at}.{name}_norm"), f"{at}.{name}")
            x = x + (norm(update, f"{at}.after_{name}") if c.norm_placement == "peri" else update)
    logits = linear(norm(x, "final_norm"), "token_embedding" if c.tie_weights else "head")
    return CAPS[c.logit_cap_curve](logits, c.logit_cap) if c.logit_cap else logits, sum(added)
