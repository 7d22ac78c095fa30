"""What each parameter is for, as far as inits and optimizers need to know.

A part may say which of its layers write to the residual stream (`output_layers`), and how many
matrices a parameter holds (`stacked`). An ordinary module needs to say neither.
"""

from dataclasses import dataclass
from typing import cast

from torch import Tensor, nn

from gpt.errors import UserError, suggest
from gpt.model.registry import kind_of

BRANCH_KINDS = ("attention", "feed_forward", "block")


@dataclass(frozen=True)
class Role:
    name: str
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
    for name, parameter in model.named_parameters():
        prefix = name.rpartition(".")[0]
        kind, outputs = kind_of(parts[prefix]), getattr(parts[prefix], "output_layers", ("out",))
        is_output = kind in BRANCH_KINDS and prefix.rpartition(".")[2] in outputs
        found.append(Role(name, parameter, modules[prefix], kind, is_output, stacked.get(name)))
    return found


def _stacked(module: nn.Module) -> dict[str, int]:
    stacked = getattr(module, "stacked", None)
    if not isinstance(stacked, dict):
        return {}
    parameters = dict(module.named_parameters())
    for name, count in stacked.items():
        where = f"{type(module).__name__}.stacked"
        if name not in parameters:
            raise UserError(f"{where}: there is no parameter {name}. {suggest(name, parameters)}")
        if (shape := parameters[name].shape)[:-1].numel() % count or len(shape) < 2:
            raise UserError(f"{where}: the rows of {name} do not make {count} matrices. Mend it.")
    return stacked
