"""What goes into optimizer.safetensors, and how it gets back to each rank.

Our own optimizers hold the same state on every rank. A user's may give each rank a shard.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpt.errors import UserError
from gpt.model.registry import is_ours
from gpt.model.weights import checksum
from gpt.optim.optimizer import OptimizerWrapper
from gpt.optim.state import State
from gpt.training.devices.world import World

# Where model.safetensors has the weights for evaluation, those that are trained go under this.
TRAINING_WEIGHTS = "training_weights/"

Layout = dict[str, Any]


class OptimizerFile(NamedTuple):
    layout: Layout
    """Rank 0's. For a user's optimizer on several ranks, `ranks` in it has the layout of each."""
    tensors: dict[str, Tensor]


def collect(optimizer: OptimizerWrapper, world: World) -> OptimizerFile:
    """Every rank has to call it."""
    state = optimizer.state()
    layout, tensors = state.layout, state.tensors
    if world.size > 1 and not is_ours("optimizer", optimizer.config.optimizer):
        layout, tensors = _of_all_ranks(state, world)
    if optimizer.has_eval_weights:
        # Copies, because `eval` is about to change the weights and perhaps the state.
        live = tensors | _training_weights(optimizer)
        tensors = {name: tensor.detach().to("cpu", copy=True) for name, tensor in live.items()}
    return OptimizerFile(layout | {"has_training_weights": optimizer.has_eval_weights}, tensors)


def distribute(
    optimizer: OptimizerWrapper,
    world: World,
    layout: Layout | None,
    fill: Callable[[Mapping[str, Tensor]], None],
    *,
    is_new_code: bool,
) -> None:
    """`fill` copies the file's tensors into those that it is given, on every rank."""
    state = optimizer.state()
    if layout is None:  # format 1 has only our own optimizers, which make their state at once
        fill(state.tensors)
        return

    own = _layout_of_rank(layout, world)
    state = state.to_receive(own | {"constants": {}} if is_new_code else own, world.device.target)
    weights = _training_weights(optimizer) if layout.get("has_training_weights") else {}
    if "stored_as" in own:
        stored = {
            stored_name: _empty(of_rank["tensors"][name])
            for of_rank in layout["ranks"]
            for name, stored_name in of_rank["stored_as"].items()
        }
        fill(stored | weights)
        for name, tensor in state.tensors.items():
            tensor.detach().copy_(stored[own["stored_as"].get(name, name)])
    else:
        fill(state.tensors | weights)
    optimizer.load_state(state)


def _of_all_ranks(state: State, world: World) -> OptimizerFile:
    """A tensor that differs from rank 0's is stored under a name such as rank3/weight.momentum."""
    layouts = world.gather(state.layout)
    checksums = world.gather({name: checksum({name: t}) for name, t in state.tensors.items()})
    contents = [(layout["outline"], sums) for layout, sums in zip(layouts, checksums)]
    if all(content == contents[0] for content in contents):
        return OptimizerFile(layouts[0] | {"ranks": layouts}, state.tensors)

    tensors = {}
    for rank, layout in enumerate(layouts):
        layout["stored_as"] = {
            name: f"rank{rank}/{name}" if rank else name
            for name, value in checksums[rank].items()
            if rank == 0 or value != checksums[0].get(name)
        }
        for name, stored_name in layout["stored_as"].items():
            tensor = _empty(layout["tensors"][name])
            if rank == world.rank:
                tensor.copy_(state.tensors[name].detach())
            world.copy_from(rank, tensor)
            if world.local_rank == 0:  # the others never write
                tensors[stored_name] = tensor
    return OptimizerFile(layouts[0] | {"ranks": layouts}, tensors)


def _layout_of_rank(layout: Layout, world: World) -> Layout:
    layouts = layout.get("ranks", [layout])
    if len(layouts) == world.size:
        return layouts[world.rank]
    if "stored_as" in layout:
        raise UserError(
            f"The optimizer keeps different state on each of the {len(layouts)} ranks that this "
            f"run began on, so it cannot resume on {world.size}. Start it with torchrun "
            f"--nproc_per_node={len(layouts)}."
        )
    # A whole number that a constructor sets may be the rank, or the number of ranks.
    floats = {path: v for path, v in layout.get("constants", {}).items() if isinstance(v, float)}
    return layout | {"constants": floats}


def _training_weights(optimizer: OptimizerWrapper) -> dict[str, Tensor]:
    return {TRAINING_WEIGHTS + name: tensor for name, tensor in optimizer.parameters.items()}


def _empty(description: list[Any]) -> Tensor:
    shape, kind, _ = description
    return torch.empty(shape, dtype=getattr(torch, kind.removeprefix("torch.")))
