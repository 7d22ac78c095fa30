"""A gptlab model. It runs without gptlab."""

from __future__ import annotations

from collections import Counter
from collections import defaultdict
from collections.abc import Callable
from collections.abc import Iterable
from collections.abc import Iterator
from collections.abc import Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from dataclasses import field
from torch import Tensor
from torch import nn
from torch.nn import functional as F
from transformers import DynamicCache
from transformers import GenerationMixin
from transformers import PreTrainedModel
from transformers import PretrainedConfig
from transformers.modeling_outputs import CausalLMOutputWithPast
from types import SimpleNamespace
from typing import Any
from typing import NamedTuple
from typing import Self
from typing import TypeVar
from typing import cast
import difflib
import hashlib
import inspect
import numpy as np
import random
import re
import sys
import torch


PART_KEYS = {'norm': 'model.norm_type', 'feed_forward': 'model.feed_forward', 'attention': 'model.attention', 'block': 'model.block', 'embedding': 'model.embedding', 'head': 'model.head', 'positions': 'model.positions', 'init': 'model.init', 'optimizer': 'train.optimizer', 'schedule': 'train.schedule'}


Factory = Callable[..., Any]


class Choice(str):
    """It compares with plain text by its name alone, and with another choice by its options too.

    Once bound, it carries the class that it stands for, so that two versions of one part can be in
    a process at once. That class is never stored or sent.
    """
    options: dict[str, Any]
    factory: Factory | None

    def __new__(cls, name: str, options: Mapping[str, Any] | None=None, factory: Factory | None=None) -> Self:
        choice = super().__new__(cls, name)
        choice.options, choice.factory = (dict(options or {}), factory)
        return choice

    @classmethod
    def read(cls, value: Any) -> Self:
        """From a name, or from a mapping of `name` and the options."""
        if isinstance(value, cls):
            return value
        options = dict(value) if isinstance(value, Mapping) else {'name': value}
        if not isinstance((name := options.pop('name', None)), str):
            raise ValueError("should be a part's name, or {name: NAME, OPTION: VALUE}")
        return cls(name.lower(), options)

    def __eq__(self, other: object) -> bool:
        has_other_options = isinstance(other, Choice) and other.options != self.options
        return super().__eq__(other) is True and (not has_other_options)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return (Choice, (str(self), self.options))

    def __deepcopy__(self, memo: object) -> Self:
        return self


def chosen(section: Any, kind: str) -> Choice:
    """The part of this kind that a model's or a training's settings name."""
    return getattr(section, PART_KEYS[kind].partition('.')[2])


CPU = torch.device('cpu')


def derive_seed(*key: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:7])


def reseed(*key: object, device: torch.device=CPU) -> None:
    """Seed every global generator that a part might draw from."""
    seed = derive_seed(*key)
    random.seed(seed)
    np.random.seed(seed % 2 ** 32)
    torch.default_generator.manual_seed(seed)
    if device.type in ('cuda', 'mps'):
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def seeded(*key: object, device: torch.device=CPU) -> Iterator[None]:
    """Reseed, and afterwards put the generators back as they were."""
    python, numpy = (random.getstate(), np.random.get_state())
    gpus = [device] if device.type in ('cuda', 'mps') else []
    try:
        with torch.random.fork_rng(gpus, device_type=device.type if gpus else 'cuda'):
            reseed(*key, device=device)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


USERS_PACKAGE = 'gptlab_code_'


class UserError(Exception):
    """A problem that the user can fix. The message names its cause and the remedy."""
    exit_status = 2


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """Name the choice nearest to a mistyped word, or all of them when none is near."""
    choices = list(choices)
    if (nearest := difflib.get_close_matches(wrong.lower(), choices, n=1, cutoff=0.55)):
        return f'Did you mean {nearest[0]}?'
    return f"Choose from: {', '.join(choices)}."


Registered = TypeVar('Registered', bound=Factory)


Parts = dict[tuple[str, str], Factory]


REGISTRY: dict[str, dict[str, Factory]] = {kind: {} for kind in PART_KEYS}


USERS_PARTS: dict[str, Parts] = defaultdict(dict)


LIVE = ''


SECOND_ARGUMENTS = {'attention': 'context', 'block': 'context', 'positions': 'positions'}


def register(kind: str, name: str) -> Callable[[Registered], Registered]:
    """Let configs choose the decorated class by `name`."""
    if kind not in PART_KEYS:
        raise UserError(f'register: {kind!r} is not a kind of part. {suggest(kind, PART_KEYS)}')
    if not re.fullmatch('[\\w.+-]+', name):
        raise UserError(f'register: {name!r} should have only letters, digits and _ . + -.')
    package = sys._getframe(1).f_globals.get('__name__', '').partition('.')[0]
    name = name.lower()

    def add(factory: Registered) -> Registered:
        if package == 'gpt':
            REGISTRY[kind][name] = factory
        elif not package.startswith(USERS_PACKAGE):
            USERS_PARTS[LIVE][kind, name] = factory
        elif USERS_PARTS[package].setdefault((kind, name), factory) is not factory:
            raise UserError(f'Two parts are registered as the {kind} {name}. Rename one.')
        return factory
    return add


def factory_of(kind: str, choice: Choice) -> Factory:
    return choice.factory or REGISTRY[kind].get(choice) or USERS_PARTS[LIVE][kind, choice]


def instantiate(kind: str, choice: Choice, *arguments: Any, **offered: Any) -> Any:
    """Call a part with `arguments`, its options, and those of `offered` that it names."""
    factory = factory_of(kind, choice)
    named = inspect.signature(factory).parameters
    wanted = {name: value for name, value in offered.items() if name in named}
    return factory(*arguments, **wanted, **choice.options)


@dataclass
class Place:
    """Where in the model a part is being made, such as the second norm of the third block."""
    key: tuple[object, ...]
    layer: int | None = None
    made: Counter[str] = field(default_factory=Counter)


_place: ContextVar[Place | None] = ContextVar('place', default=None)


@contextmanager
def placed(place: Place) -> Iterator[None]:
    """Each place draws from a generator of its own, so swapping a part leaves the others alone."""
    token = _place.set(place)
    try:
        with seeded(*place.key):
            yield
    finally:
        _place.reset(token)


def current_layer() -> int | None:
    """The number, from 0, of the block that is being made."""
    return place.layer if (place := _place.get()) else None


def make(kind: str, config: Settings, width: int | None=None) -> nn.Module:
    """A new module of the part that the config names. A norm may have another `width`."""
    parent, choice = (_place.get() or Place((0,)), chosen(config, kind))
    number = parent.made[kind]
    parent.made[kind] += 1
    place = Place((*parent.key, kind, number), number if kind == 'block' else parent.layer)
    arguments = (width or config.emb_dim, config.norm_eps) if kind == 'norm' else (config,)
    with placed(place):
        module = instantiate(kind, choice, *arguments, layer=place.layer)
    if not isinstance(module, nn.Module):
        raise UserError(f'The {kind} {choice} is not a module. Derive it from torch.nn.Module.')
    vars(module)['_gptlab_kind'] = kind
    if kind in SECOND_ARGUMENTS and (not _takes_second(module, SECOND_ARGUMENTS[kind])):
        module.register_forward_pre_hook(_only_x)
    return module


def _takes_second(module: nn.Module, name: str) -> bool:
    parameters = list(inspect.signature(module.forward).parameters.values())
    if any((parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)):
        return True
    return any((p.kind is p.POSITIONAL_OR_KEYWORD and (p.name == name or p.default is p.empty) for p in parameters[1:2]))


def _only_x(module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return arguments[:1]


class RMSNorm(nn.Module):

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight


class KVCache:
    """Each layer's keys and values so far, so that generation reads a token only once."""

    def __init__(self) -> None:
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    def update(self, keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        if (past := self.layers.get(layer)):
            keys, values = (torch.cat([past[0], keys], 2), torch.cat([past[1], values], 2))
        self.layers[layer] = (keys, values)
        return (keys, values)

    def get_seq_length(self) -> int:
        return self.layers[0][0].size(2) if self.layers else 0


class Context(NamedTuple):
    """What a block passes on to its attention. The defaults stand for a whole, unpadded batch."""
    positions: Tensor | None = None
    '(T,), or (B, T) in a padded batch.'
    rotation: Callable[[Tensor, Tensor], Tensor] | None = None
    mask: Tensor | None = None
    'True where a query may see a key. None is the plain causal mask.'
    cache: KVCache | None = None

    def rotate(self, heads: Tensor) -> Tensor:
        """Apply the model's positions to (B, H, T, D/H) queries or keys, if they act there."""
        if self.rotation is None or self.positions is None:
            return heads
        return self.rotation(heads, self.positions)


NO_CONTEXT = Context()


class HeadNorm(RMSNorm):
    """QK-norm. Under autocast its input is half precision, whose squares could overflow."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float()).type_as(x)


class Attention(nn.Module):

    def __init__(self, config: Settings) -> None:
        super().__init__()
        self.layer = current_layer() or 0
        self.stacked = {'qkv.weight': 3}
        self.n_heads = config.n_heads
        self.drop_rate = config.drop_rate
        self.qkv = nn.Linear(config.emb_dim, 3 * config.emb_dim, bias=config.qkv_bias)
        self.out = nn.Linear(config.emb_dim, config.emb_dim, bias=config.bias)
        head_norm = HeadNorm if config.qk_norm else nn.Identity
        self.q_norm = head_norm(config.emb_dim // config.n_heads, config.norm_eps)
        self.k_norm = head_norm(config.emb_dim // config.n_heads, config.norm_eps)

    def forward(self, x: Tensor, context: Context=NO_CONTEXT) -> Tensor:
        q, k, v = (part.unflatten(-1, (self.n_heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, dim=-1))
        q, k = (context.rotate(self.q_norm(q)), context.rotate(self.k_norm(k)))
        if context.cache is not None:
            k, v = context.cache.update(k, v, self.layer)
        mask, dropout = (context.mask, self.drop_rate if self.training else 0.0)
        mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None)
        return self.out(mixed.transpose(1, 2).flatten(2))


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(logits / cap) if cap else logits


class Block(nn.Module):

    def __init__(self, config: Settings) -> None:
        super().__init__()
        self.attention_norm = make('norm', config)
        self.attention = make('attention', config)
        self.feed_forward_norm = make('norm', config)
        self.feed_forward = make('feed_forward', config)
        is_peri = config.norm_placement == 'peri'
        self.after_attention = make('norm', config) if is_peri else nn.Identity()
        self.after_feed_forward = make('norm', config) if is_peri else nn.Identity()
        self.dropout = nn.Dropout(config.drop_rate)

    def forward(self, x: Tensor, context: Context=NO_CONTEXT) -> Tensor:
        update = self.attention(self.attention_norm(x), context)
        x = x + self.dropout(self.after_attention(update.type_as(x)))
        update = self.feed_forward(self.feed_forward_norm(x))
        return x + self.dropout(self.after_feed_forward(update.type_as(x)))


class Scale(nn.Module):

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


class GPT(nn.Module):

    def __init__(self, config: Settings, seed: int=0) -> None:
        """`seed` decides what the parts draw in their constructors."""
        super().__init__()
        self.config, self.seed = (config, seed)
        is_scaled = getattr(factory_of('norm', config.norm_type), 'scales_embeddings', False)
        with placed(Place((seed,))):
            self.token_embedding = make('embedding', config)
            self.position_embedding = make('positions', config)
            self.embedding_scale = Scale() if is_scaled else nn.Identity()
            self.dropout = nn.Dropout(config.drop_rate)
            self.blocks = nn.ModuleList((make('block', config) for _ in range(config.n_layers)))
            self.final_norm = make('norm', config)
            self.head = None if config.tie_weights else make('head', config)

    def forward(self, ids: Tensor) -> Tensor:
        """(B, T) token ids to (B, T, V) logits."""
        return self.logits(self.features(ids))

    def features(self, ids: Tensor, cache: KVCache | None=None, positions: Tensor | None=None, mask: Tensor | None=None) -> Tensor:
        """(B, T) token ids, which follow those in `cache`, to the head's (B, T, D) input.

        `positions` and `mask` are for padded batches; left out, they are the plain causal ones.
        """
        past = 0 if cache is None else cache.get_seq_length()
        seen = torch.arange(past + ids.size(1), device=ids.device)
        if positions is None:
            positions = seen[past:]
        if mask is None and past:
            mask = seen <= seen[past:, None]
        context = Context(positions, getattr(self.position_embedding, 'rotate', None), mask, cache)
        x = self.position_embedding(self.token_embedding(ids), positions)
        x = self.dropout(self.embedding_scale(x))
        for block in self.blocks:
            x = block(x, context)
        return self.final_norm(x)

    def logits(self, features: Tensor) -> Tensor:
        if self.head is None:
            logits = F.linear(features, cast(Tensor, self.token_embedding.weight))
        else:
            logits = self.head(features)
        return soft_cap(logits, self.config.logit_cap)

    @property
    def head_weight(self) -> Tensor | None:
        """(V, D), if the head is nothing but a product with it, which the loss can then fuse."""
        head = self.head
        if head is None:
            return cast(Tensor, self.token_embedding.weight)
        is_plain = type(head).forward is nn.Linear.forward and (not head._forward_hooks)
        return cast(Tensor, head.weight) if is_plain and head.bias is None else None

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


class Settings(SimpleNamespace):
    """The model's config, as its parts know it from gptlab."""

    @property
    def head_dim(self) -> int:
        return self.emb_dim // self.n_heads

    def model_copy(self, *, update: Mapping[str, Any] | None=None) -> 'Settings':
        return Settings(**{**vars(self), **(update or {})})


class GptlabConfig(PretrainedConfig):
    model_type = 'gptlab'
    attribute_map = {'hidden_size': 'emb_dim', 'max_position_embeddings': 'context_length', 'num_attention_heads': 'n_heads', 'num_hidden_layers': 'n_layers'}


class GptlabForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = GptlabConfig
    base_model_prefix = 'model'
    _no_split_modules = ('GPT',)

    def __init__(self, config: GptlabConfig) -> None:
        super().__init__(config)
        settings: Any = Settings(**{key: getattr(config, key) for key in config.gptlab['model']})
        for key, value in vars(settings).items():
            if f'model.{key}' in PART_KEYS.values():
                setattr(settings, key, Choice.read(value))
        with torch.device('cpu'):
            self.model = GPT(settings, config.gptlab['seed'])
        saved = self.model.state_dict()
        self.unsaved = {name: b for name, b in self.model.named_buffers() if name not in saved}
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Parts have set their own. This gives back the buffers that loading has emptied."""
        for name, original in self.unsaved.items():
            if (buffer := self.model.get_buffer(name)) is not original:
                buffer.data = original.to(buffer.device)

    def prepare_inputs_for_generation(self, input_ids: Tensor, attention_mask: Tensor | None=None, **options: Any) -> dict[str, Any]:
        if not self.config.is_incremental:
            return {'input_ids': input_ids, 'attention_mask': attention_mask}
        return super().prepare_inputs_for_generation(input_ids, attention_mask=attention_mask, **options)

    def get_input_embeddings(self) -> nn.Module:
        return self.model.token_embedding

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None=None, position_ids: Tensor | None=None, cache: Any=None, past_key_values: Any=None, labels: Tensor | None=None, use_cache: bool | None=None, **unused: Any) -> CausalLMOutputWithPast:
        cache = past_key_values if cache is None else cache
        if self.config.is_incremental:
            cache = DynamicCache() if use_cache and cache is None else cache
            mask = None if attention_mask is None else _causal_mask(attention_mask, input_ids.size(1))
            logits = self.model.logits(self.model.features(input_ids, cache, position_ids, mask))
        else:
            logits, cache = (self._without_padding(input_ids, attention_mask), None)
        loss = None
        if labels is not None:
            loss = nn.functional.cross_entropy(logits[:, :-1].float().mT, labels[:, 1:])
        return CausalLMOutputWithPast(loss, logits, cache)

    def _without_padding(self, ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        """For parts that mix tokens on their own, and know of neither a cache nor a mask."""
        if attention_mask is None:
            return self.model(ids)
        order = attention_mask.long().argsort(dim=1, descending=True, stable=True)
        logits = self.model(ids.gather(1, order))
        return logits.take_along_dim(order.argsort(1)[..., None], 1)


def _causal_mask(attention_mask: Tensor, length: int) -> Tensor:
    keys = torch.arange(attention_mask.size(1), device=attention_mask.device)
    queries = keys[-length:, None]
    return (keys < queries) & attention_mask[:, None, None].bool() | (keys == queries)


ADDED_LOSSES, PART_METRICS = ('added_losses/', 'part_metrics/')


class _Collector:
    values: dict[str, list[Tensor | float]] | None = None


_collector = _Collector()


def add_loss(name: str, value: Tensor) -> None:
    """Add a number to the mean cross-entropy that is minimised. Calls with one name add up."""
    _collect(ADDED_LOSSES + name, value)


def _collect(key: str, value: Tensor | float) -> None:
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f'{key} should be one number, and has the shape {tuple(value.shape)}')
    if _collector.values is not None:
        _collector.values.setdefault(key, []).append(value)


class LpNorm(nn.Module):

    def __init__(self, width: int, eps: float, power: float=1.0):
        super().__init__()
        self.eps, self.power = (eps, power)
        self.weight = nn.Parameter(1 + 0.1 * torch.randn(width))
        self.register_buffer('tilt', 1 + 0.1 * torch.rand(width), persistent=False)

    def forward(self, x):
        size = (x.abs().pow(self.power).mean(-1, keepdim=True) + self.eps) ** (1 / self.power)
        add_loss('size', 0.01 * size.mean())
        return x / size * self.weight * self.tilt


class FeedForward(nn.Module):
    inputs = 1

    def __init__(self, config: Settings) -> None:
        super().__init__()
        hidden = 4 * config.emb_dim if self.inputs == 1 else 8 * max(1, round(config.emb_dim / 3))
        self.stacked = {'up.weight': self.inputs}
        self.up = nn.Linear(config.emb_dim, self.inputs * hidden, bias=config.bias)
        self.out = nn.Linear(hidden, config.emb_dim, bias=config.bias)

    def activation(self, x: Tensor) -> Tensor:
        return F.gelu(x, approximate='tanh')

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.activation(self.up(x)))


class Table(nn.Embedding):

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:
            super().reset_parameters()


class TokenTable(Table):

    def __init__(self, config: Settings) -> None:
        super().__init__(config.vocab_size, config.emb_dim)


class LinearHead(nn.Linear):

    def __init__(self, config: Settings) -> None:
        super().__init__(config.emb_dim, config.vocab_size, bias=False)


class LearnedPositions(Table):

    def __init__(self, config: Settings) -> None:
        super().__init__(config.context_length, config.emb_dim)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        return x + super().forward(positions)


register('norm', 'lp')(LpNorm)
register('feed_forward', 'gelu')(FeedForward)
register('attention', 'softmax')(Attention)
register('block', 'standard')(Block)
register('embedding', 'table')(TokenTable)
register('head', 'linear')(LinearHead)
register('positions', 'learned')(LearnedPositions)
