"""What each parameter is for, as far as inits and optimizers need to know.

A part may say which of its layers write to the residual stream (`output_layers`), and how many
matrices a parameter holds (`stacked`). Both are optional.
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
    """The name that its layer uses. Under `weight_norm`, two parameters are both `out.weight`."""
    parameter: nn.Parameter
    layer: nn.Module
    kind: str | None
    """The kind of the innermost part that holds it."""
    is_output: bool
    """Whether its layer writes to the residual stream."""
    stacked: int | None
    """How many matrices it holds, if its part says so."""

    @property
    def attribute(self) -> str:
        """The last piece of its name, such as `weight`."""
        return self.name.rpartition(".")[2]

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
        """The number of inputs to each output of a linear or convolutional layer."""
        return cast(Tensor, self.layer.weight)[0].numel()


def roles(model: nn.Module) -> list[Role]:
    """One for each parameter, in the order of `named_parameters`."""
    modules = dict(model.named_modules())
    stacked = {
        f"{prefix}.{name}": count
        for prefix, module in modules.items()
        for name, count in _stacked(module).items()
    }
    parts: dict[str, nn.Module] = {}  # the innermost part around each module
    for prefix, module in modules.items():
        parts[prefix] = module if kind_of(module) else parts.get(prefix.rpartition(".")[0], model)

    found = []
    for stored_name, parameter in model.named_parameters():
        name = _plain_name(stored_name, modules)
        prefix = name.rpartition(".")[0]
        kind = kind_of(parts[prefix])
        outputs = getattr(parts[prefix], "output_layers", ("out",))
        is_output = kind in BRANCH_KINDS and prefix.rpartition(".")[2] in outputs
        count = stacked.get(stored_name) or stacked.get(name)
        found.append(Role(name, parameter, modules[prefix], kind, is_output, count))
    return found


def _plain_name(name: str, modules: dict[str, nn.Module]) -> str:
    """Turn `parametrizations.weight.original0`, or the older `weight_g`, back into `weight`."""
    name = re.sub(r"(^|\.)parametrizations\.(\w+)\.original\d*$", r"\1\2", name)
    prefix, _, last = name.rpartition(".")
    stem = re.sub(r"_(g|v|orig)$", "", last)
    is_computed = isinstance(vars(modules[prefix]).get(stem), Tensor)
    return name.removesuffix(last) + stem if is_computed else name


def _stacked(module: nn.Module) -> dict[str, int]:
    stacked = getattr(module, "stacked", None)
    if not isinstance(stacked, dict):
        return {}
    modules = dict(module.named_modules())
    parameters = dict(module.named_parameters())
    parameters |= {_plain_name(name, modules): tensor for name, tensor in parameters.items()}
    for name, count in stacked.items():
        where = f"{type(module).__name__}.stacked"
        if name not in parameters:
            raise UserError(f"{where}: there is no parameter {name}. {suggest(name, parameters)}")
        shape = parameters[name].shape
        if len(shape) < 2 or shape[:-1].numel() % count:
            raise UserError(
                f"{where}: the rows of {name} do not make {count} matrices. Correct that number."
            )
    return stacked
