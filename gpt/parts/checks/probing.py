"""What the checks share: repeatable passes, and naming the part that is to blame."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from gpt.config.choice import PART_KEYS, chosen
from gpt.model.passes import keeping_buffers
from gpt.model.registry import kind_of
from gpt.model.seeding import seeded
from gpt.model.transformer import GPT

TOLERANCE = 2e-5  # of a tensor's largest value
TRAINING_LENGTH = 128


def describe(model: GPT, part: nn.Module) -> str:
    kind = str(kind_of(part))
    return f"{PART_KEYS[kind]} {chosen(model.config, kind)}"


def owner_of(model: GPT, name: str) -> str:
    """The part that holds a tensor or an attribute."""
    while "." in name:
        name = name.rpartition(".")[0]
        module = model.get_submodule(name)
        if kind_of(module):
            return describe(model, module)
    return "the model"


def is_close(found: Tensor, wanted: Tensor) -> bool:
    """What is not finite is left to the watch for divergence."""
    return not (found - wanted).abs().max() > TOLERANCE * wanted.abs().max()


@contextmanager
def watching_parts(model: GPT, watch: Callable[[nn.Module, Any], None]) -> Iterator[None]:
    with ExitStack() as stack:
        for part in filter(kind_of, model.modules()):
            stack.enter_context(part.register_forward_hook(lambda m, _, output: watch(m, output)))
        yield


class WithoutDropout(TorchFunctionMode):
    """Where tokens are gathered, as for experts, later ones would shift the earlier ones' masks."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return args[0] if function is F.dropout else function(*args, **kwargs or {})


def probe_logits(model: GPT, ids: Tensor) -> Tensor:
    with keeping_buffers(model), seeded("causal", device=ids.device), WithoutDropout():
        return model(ids)


def first_to_differ(model: GPT, ids: Tensor, changed: Tensor, where: tuple[slice, ...]) -> str:
    outputs: list[tuple[nn.Module, Tensor]] = []
    with watching_parts(model, lambda part, output: outputs.append((part, output.clone()))):
        probe_logits(model, ids)
        count = len(outputs)
        probe_logits(model, changed)
    for (part, before), (_, after) in zip(outputs[:count], outputs[count:]):
        is_comparable = before.shape == after.shape and before.shape[:2] == ids.shape
        if is_comparable and not is_close(after[where], before[where]):
            return describe(model, part)
    return "the model"
