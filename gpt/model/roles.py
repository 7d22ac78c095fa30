"""What each parameter is for, as far as inits and optimizers need to know.

A part may say which of its layers write to the residual stream (`output_layers`), and how many
matrices a parameter holds (`stacked`). An ordinary module needs to say neither.
"""

import re
from dataclasses import dataclass
from typing import cast

from torch import Tensor, nn

from gpt.errors import UserError, suggest
from gpt.model.registry import kind_of

BRANCH_KINDS = ("attention", "feed_forward", "block")


@dataclass(frozen=True)
class Role:
    name: str
    """As its layer uses it, so `out.weight` also for the two that `weight_norm` makes of that."""
    parameter: nn.Parameter
    layer: nn.Module
    kind: str | None
    """Of the innermost part that holds it."""
    is_output: bool
    """Whether its layer writes to the residual stream."""
    stacked: int | None

    @property
    def is_bias(self) -> bool:
        return self.name.endswith(".bias")

    @property
    def is_embedding(self) -> bool:
        return isinstance(self.layer, nn.Embedding) or self.kind in ("embedding", "positions")

    @property
    def is_matrix(self) -> bool:
        return sum(size > 1 for size in self.parameter.shape) > 1 and not self.is_embedding

    @property
    def fan_in(self) -> int:
        """Of a linear or a convolutional layer."""
        return cast(Tensor, self.layer.weight)[0].numel()


def roles(model: nn.Module) -> list[Role]:
    """In the order of `named_parameters`."""
    modules = dict(model.named_modules())
    stacked = {
        f"{prefix}.{name}": count
        for prefix, module in modules.items()
        for name, count in _stacked(module).items()
    }
    parts: dict[str, nn.Module] = {}
    for prefix, module in modules.items():
        parts[prefix] = module if kind_of(module) else parts.get(prefix.rpartition(".")[0], model)

    found = []
    for stored_name, parameter in model.named_parameters():
        name = _plain_name(stored_name, modules)
        prefix = name.rpartition(".")[0]
        kind, outputs = kind_of(parts[prefix]), getattr(parts[prefix], "output_layers", ("out",))
        is_output = kind in BRANCH_KINDS and prefix.rpartition(".")[2] in outputs
        count = stacked.get(stored_name) or stacked.get(name)
        found.append(Role(name, parameter, modules[prefix], kind, is_output, count))
    return found


def _plain_name(name: str, modules: dict[str, nn.Module]) -> str:
    """PyTorch stores a reparametrized tensor under other names, in a new way and in an old one."""
    name = re.sub(r"(^|\.)parametrizations\.(\w+)\.original\d*$", r"\1\2", name)
    prefix, _, last = name.rpartition(".")
    stem = re.sub(r"_(g|v|orig)$", "", last)
    is_computed = isinstance(vars(modules[prefix]).get(stem), Tensor)
    return name.removesuffix(last) + stem if is_computed else name


def _stacked(module: nn.Module) -> dict[str, int]:
    stacked = getattr(module, "stacked", None)
    if not isinstance(stacked, dict):
        return {}
    modules, parameters = dict(module.named_modules()), dict(module.named_parameters())
    parameters |= {_plain_name(name, modules): tensor for name, tensor in parameters.items()}
    for name, count in stacked.items():
        where = f"{type(module).__name__}.stacked"
        if name not in parameters:
            raise UserError(f"{where}: there is no parameter {name}. {suggest(name, parameters)}")
        if (shape := parameters[name].shape)[:-1].numel() % count or len(shape) < 2:
            raise UserError(f"{where}: the rows of {name} do not make {count} matrices. Mend it.")
    return stacked
