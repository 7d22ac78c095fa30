"""Refuse, before training, a model whose results could not be believed or repeated."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from gpt.config import ModelConfig
from gpt.config.choice import PART_KEYS, chosen
from gpt.errors import UserError
from gpt.model.attention import KVCache
from gpt.model.build import construct
from gpt.model.objective import Objective
from gpt.model.passes import add_noise, fixed_ids, keeping_buffers
from gpt.model.registry import kind_of
from gpt.model.roles import roles
from gpt.model.scalars import ADDED_LOSSES
from gpt.model.seeding import seeded
from gpt.model.transformer import GPT
from gpt.parts.miniature import LONGEST, miniature

TOLERANCE = 2e-5  # of a tensor's largest value
TRAINING_LENGTH = 128


@torch.no_grad()
def check_model(model: GPT) -> None:
    """`model` is a miniature with noise on its weights, so that no gate that starts shut hides."""
    config = model.config
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("Every parameter of the model is frozen. Leave some to be trained.")
    ids = fixed_ids(2, min(config.context_length, LONGEST), config.vocab_size)
    short = ids[:, :TRAINING_LENGTH]
    _check_wiring(model.eval(), short)
    for is_training, batch in ((False, ids), (True, short)):
        _check_weights_stay(model.train(is_training), short)
        _check_state(model, short)
        _check_causal(model, batch)
    _check_fused_loss(model.eval(), short)


@torch.no_grad()
def depends_on_microbatch(model: GPT) -> bool:
    """Whether the losses that parts add to two sequences are not the mean of those for each."""
    batch = fixed_ids(
        2, min(model.config.context_length, TRAINING_LENGTH) + 1, model.config.vocab_size
    )
    batch[0] = batch[0, 0]  # so that the two are routed differently

    def added(rows: Tensor) -> Tensor:
        with keeping_buffers(model.train()), seeded("microbatch"), _WithoutDropout():
            scalars = Objective(model)(rows, torch.ones(()))[1]
        return sum((v for k, v in scalars.items() if k.startswith(ADDED_LOSSES)), torch.zeros(()))

    whole = added(batch)
    return bool(whole) and not _is_close((added(batch[:1]) + added(batch[1:])) / 2, whole)


def unzeroed_parts(model: GPT) -> list[str]:
    """The branches that `zero_init` and GPT-2's scaled init miss, as they name no output layer."""
    outputs = [role.name for role in roles(model) if role.is_output]
    missed = {
        _describe(model, module)
        for prefix, module in model.named_modules()
        if kind_of(module) in ("attention", "feed_forward")
        and not hasattr(module, "output_layers")
        and not any(name.startswith(f"{prefix}.") for name in outputs)
    }
    return sorted(missed) if model.config.zero_init or model.config.init == "gpt2" else []


@torch.no_grad()
def is_incremental(config: ModelConfig) -> bool:
    """Whether the KV cache and padding masks work. They don't if a part mixes tokens on its own."""
    model = construct(miniature(config), 0).eval()
    add_noise(model, 0.3, seed=0)
    length = min(model.config.context_length, LONGEST)
    ids, cache = fixed_ids(1, length, model.config.vocab_size), KVCache()
    seen = torch.arange(length)
    padding = length // 3
    mask = (seen <= seen[:, None]) & (seen >= padding) | (seen == seen[:, None])
    try:
        with seeded("incremental"):
            pieces = [piece for piece in ids.tensor_split([length // 2, -1], 1) if piece.numel()]
            cached = torch.cat([model.logits(model.features(p, cache)) for p in pieces], 1)
            positions = (seen - padding).clamp(min=0)[None]
            padded = model.logits(model.features(ids, None, positions, mask[None, None]))
            return _is_close(cached, model(ids)) and _is_close(
                padded[:, padding:], model(ids[:, padding:])
            )
    except Exception:  # a part that was not written for them can fail in any way
        return False


def _describe(model: GPT, part: nn.Module) -> str:
    kind = str(kind_of(part))
    return f"{PART_KEYS[kind]} {chosen(model.config, kind)}"


def _owner(model: GPT, name: str) -> str:
    """The part that holds a tensor or an attribute."""
    while name := name.rpartition(".")[0]:
        if kind_of(module := model.get_submodule(name)):
            return _describe(model, module)
    return "the model"


def _is_close(found: Tensor, wanted: Tensor) -> bool:
    """What is not finite is left to the watch for divergence."""
    return not (found - wanted).abs().max() > TOLERANCE * wanted.abs().max()


@contextmanager
def _watching_parts(model: GPT, watch: Callable[[nn.Module, Any], None]) -> Iterator[None]:
    with ExitStack() as stack:
        for part in filter(kind_of, model.modules()):
            stack.enter_context(part.register_forward_hook(lambda m, _, output: watch(m, output)))
        yield


def _check_wiring(model: GPT, ids: Tensor) -> None:
    """Each part returns what the next one expects, and none that the config names is bypassed."""
    config, positions, rotations = model.config, model.position_embedding, []

    def check_shape(part: nn.Module, output: Any) -> None:
        wanted = (*ids.shape, config.vocab_size if kind_of(part) == "head" else config.emb_dim)
        found = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        if found != wanted and (kind_of(part) != "norm" or isinstance(found, str)):
            raise UserError(
                f"{_describe(model, part)} returns {found}, where a tensor of {wanted} is needed. "
                "Return that alone, and pass any loss to gpt.add_loss."
            )

    if rotate := getattr(positions, "rotate", None):
        vars(positions)["rotate"] = lambda *args: rotations.append(args) or rotate(*args)  # type: ignore[func-returns-value]
    with keeping_buffers(model), _watching_parts(model, check_shape), seeded("wiring"):
        model(ids)
    vars(positions).pop("rotate", None)
    if rotate and not rotations:
        raise UserError(
            f"model.positions is {config.positions}, but no layer applies it, so the model would "
            f"have no positions. In model.block {config.block} and model.attention "
            f"{config.attention}, take a `context`, and pass queries and keys through "
            "context.rotate. Or set model.positions to learned."
        )


def _check_fused_loss(model: GPT, ids: Tensor) -> None:
    batch, logits = torch.cat([ids, ids[:, :1]], 1), _logits(model, ids)
    with keeping_buffers(model), seeded("causal"), _WithoutDropout():
        fused = Objective(model)(batch, torch.tensor(1 / ids.numel()))[1]["loss"]
    if not _is_close(fused, F.cross_entropy(logits.float().mT, batch[:, 1:])):
        raise UserError(
            "The loss that would be trained is not that of the model's logits, because the fused "
            "loss does not call GPT.forward or GPT.logits. Make your change a `head` part."
        )


def _check_weights_stay(model: GPT, ids: Tensor) -> None:
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    weights = {name: tensor.clone() for name, tensor in model.named_parameters()}
    with keeping_buffers(model), seeded("weights"):
        model(ids)
        for name, tensor in model.state_dict().items():
            if shapes.get(name) != tensor.shape:
                raise UserError(
                    f"{_owner(model, name)} makes or resizes {name} in `forward`, so a checkpoint "
                    "would not fit a new model. Make it in the constructor."
                )
            if name in weights and not _is_same(tensor, weights[name]):
                raise UserError(
                    f"{_owner(model, name)} changes the parameter {name} in `forward`, which would "
                    "differ by rank. Compute with a changed copy instead."
                )


def _check_state(model: GPT, ids: Tensor) -> None:
    """What a pass leaves behind must be the same on every rank, and be in a checkpoint."""
    is_training, saved = model.training, model.state_dict()

    def state_after(batch: Tensor) -> dict[str, Tensor]:
        with keeping_buffers(model.train(is_training)), seeded("state"):
            model(batch)
            return {name: tensor.clone() for name, tensor in _tensors(model).items()}

    def results() -> Tensor:
        return torch.stack([_logits(model.train(mode), ids) for mode in (False, is_training)])

    before = results()
    one, other = state_after(ids), state_after((ids + 1) % model.config.vocab_size)
    is_repeatable = _is_close(results(), before)
    # A tensor that is only put aside, for the user to look at, changes no result.
    for name in (name for name in one if name in saved or not is_repeatable):
        if not _is_same(one[name], other[name]):
            raise UserError(
                f"{_owner(model, name)} keeps running statistics in {name}, which would differ by "
                "rank and by microbatch size. Compute them from each token alone, or learn them."
            )
    if not is_repeatable:
        raise UserError(
            f"{_first_to_differ(model, ids, ids, (slice(None),))} gives another result each time, "
            "through state that a checkpoint would not hold. Keep state in a buffer, and draw "
            "from torch's global generator."
        )


def _is_same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and one.allclose(other, 0, 0, equal_nan=True)


def _tensors(model: GPT) -> dict[str, Tensor]:
    """The buffers, and the tensors that are plain attributes."""
    return dict(model.named_buffers()) | {
        f"{prefix}.{name}": value
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor)
    }


class _WithoutDropout(TorchFunctionMode):
    """Where tokens are gathered, as for experts, later ones would shift the earlier ones' masks."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return args[0] if function is F.dropout else function(*args, **kwargs or {})


def _logits(model: GPT, ids: Tensor) -> Tensor:
    with keeping_buffers(model), seeded("causal"), _WithoutDropout():
        return model(ids)


def _check_causal(model: GPT, ids: Tensor) -> None:
    length, logits = ids.size(1), _logits(model, ids)
    others = (ids + 1 + fixed_ids(2, length, 7, seed=1)) % model.config.vocab_size
    # An odd cut falls inside any chunk that a part may pool over.
    for cut in sorted({1, length // 2 | 1, length - 1} - {0, length}):
        changed = torch.cat([ids[:, :cut], others[:, cut:]], 1)
        if not _is_close(_logits(model, changed)[:, :cut], logits[:, :cut]):
            culprit = _first_to_differ(model, ids, changed, (slice(None), slice(cut)))
            raise UserError(
                f"The model is not causal: through {culprit}, what it predicts depends on later "
                "tokens, so its loss would mean nothing. Let each position see only itself and "
                "those before it."
            )
    changed = torch.cat([ids[:1], others[1:]])
    if not _is_close(_logits(model, changed)[0], logits[0]):
        raise UserError(
            f"{_first_to_differ(model, ids, changed, (slice(1),))} mixes the sequences of a batch, "
            "so the result would differ by rank and by microbatch size. Treat each on its own."
        )


def _first_to_differ(model: GPT, ids: Tensor, changed: Tensor, where: tuple[slice, ...]) -> str:
    outputs: list[tuple[nn.Module, Tensor]] = []
    with _watching_parts(model, lambda part, output: outputs.append((part, output.clone()))):
        _logits(model, ids)
        count = len(outputs)
        _logits(model, changed)
    for (part, before), (_, after) in zip(outputs[:count], outputs[count:]):
        is_comparable = before.shape == after.shape and before.shape[:2] == ids.shape
        if is_comparable and not _is_close(after[where], before[where]):
            return _describe(model, part)
    return "the model"
