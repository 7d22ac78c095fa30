"""Any optimizer's state as named tensors and a JSON outline, so that nothing is pickled.

This reads the optimizer's attributes and not its `state_dict`, which leaves out a counter that is
kept on the optimizer itself, and whose loading casts every tensor to its parameter's type.
"""

import sys
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpt.errors import UserError
from gpt.optim.groups import GROUP_KEYS

SEQUENCES = {"list": list, "tuple": tuple, "set": set, "deque": deque}
PLAIN = bool | int | float | str | None
NOT_STATE = ("defaults", "grad_scale", "found_inf")

Node = Any
"""A plain value, or {its type: its content}. An empty one stands for what is not state."""


@dataclass
class State:
    outline: Node = None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """The live ones, with a parameter's under its name, as in head.weight.exp_avg."""
    constants: dict[str, Node] = field(default_factory=dict)
    """The plain values that are still as the constructor set them, by their paths."""

    @property
    def layout(self) -> dict[str, Any]:
        """All but the values, for JSON."""
        table = {n: [list(t.shape), str(t.dtype), t.is_cpu] for n, t in self.tensors.items()}
        is_all_cpu = all(tensor.is_cpu for tensor in self.tensors.values())
        return {
            "outline": self.outline,
            "constants": self.constants,
            "tensors": table,
            "is_all_cpu": is_all_cpu,
        }

    def to_receive(self, layout: Mapping[str, Any], device: torch.device) -> "State":
        """A state of a saved layout, in this one's tensors as far as it has them."""
        tensors = {}
        for name, (shape, kind, is_cpu) in layout["tensors"].items():
            own, dtype = self.tensors.get(name), getattr(torch, kind.removeprefix("torch."))
            if own is None or (list(own.shape), own.dtype) != (shape, dtype):
                # From a run on a CPU, only torch's step counts belong on the host.
                is_host = is_cpu and (not layout["is_all_cpu"] or name.endswith(".step"))
                own = torch.empty(shape, dtype=dtype, device="cpu" if is_host else device)
            tensors[name] = own
        return State(layout["outline"], tensors, layout.get("constants", {}))


def _is_ours(optimizer: Any) -> bool:
    """Ours have all their state in `state`."""
    return type(optimizer).__module__.startswith("gpt.")


def _helper_class(optimizer: Any, name: str) -> type | None:
    """One that the user has defined beside the optimizer. A file can name no other class."""
    home = type(optimizer).__module__
    found = getattr(sys.modules.get(home), name, None)
    if not isinstance(found, type) or issubclass(found, Enum) or home.startswith("torch"):
        return None
    return found if found.__module__.partition(".")[0] == home.partition(".")[0] else None


def read_state(
    optimizer: Any, parameters: Mapping[str, Tensor], initial: Mapping[str, Node] | None = None
) -> State:
    """`initial` has the constants of the optimizer as it was made. Left out, it is being made.

    Constants are kept apart from the outline, so that a resume can leave them to the constructor
    when the code or the number of ranks has changed.
    """
    state = State()
    names = {id(tensor): name for name, tensor in parameters.items()}
    paths: dict[int, str] = {}

    def encode_entry(value: Any, path: str) -> Node:
        node = encode(value, path)
        items = value if isinstance(value, tuple | list) else [value]
        is_plain = all(isinstance(item, PLAIN) for item in items)
        if is_plain and (initial is None or initial.get(path, {}) == node):
            state.constants[path] = node
            return {"constant": path}
        return node

    def encode(value: Any, path: str) -> Node:
        if isinstance(value, np.generic):
            return encode(value.item(), path)
        if isinstance(value, PLAIN):
            return value
        if id(value) in names:
            return {"parameter": names[id(value)]}
        if isinstance(value, Tensor):
            state.tensors[paths.setdefault(id(value), path.removeprefix(".state."))] = value
            return {"tensor": paths[id(value)]}
        if isinstance(value, torch.Generator):
            return {"generator": value.get_state().numpy().tobytes().hex()}
        if isinstance(value, Mapping):
            keys = [(encode(key, path), names.get(id(key), key), key) for key in value]
            pairs = [[k, encode_entry(value[key], f"{path}.{name}")] for k, name, key in keys]
            return {"dict": pairs}
        for kind, sequence in SEQUENCES.items():
            if isinstance(value, sequence):
                items = [encode(item, f"{path}.{n}") for n, item in enumerate(value)]
                is_state = not items or any(item != {} for item in items)
                return {kind: items, "maxlen": getattr(value, "maxlen", None)} if is_state else {}
        if hasattr(value, "param_groups"):
            own = {"state": value.state} | vars(value)
            own["param_groups"] = {
                number: {key: item for key, item in group.items() if key not in GROUP_KEYS}
                for number, group in enumerate(own.pop("param_groups", []))
            }
            skipped = (*NOT_STATE, *(key for key in own if key.startswith("_optimizer_")))
            return {"optimizer": encode({k: v for k, v in own.items() if k not in skipped}, path)}
        if _is_ours(optimizer):
            return {}
        if _helper_class(optimizer, type(value).__name__) is type(value) and hasattr(
            value, "__dict__"
        ):
            return {"class": type(value).__name__, "attributes": encode(vars(value), path)}
        return {"unsaved": type(value).__name__}

    state.outline = encode(optimizer, "")
    return state


def write_state(optimizer: Any, parameters: Mapping[str, Tensor], state: State) -> None:
    """Into a new optimizer. Its containers are filled in place, as it may know them twice."""

    def decode(node: Node, own: Any = None) -> Any:
        match node:
            case {"constant": path}:
                return decode(state.constants.get(path, {}), own)
            case {"parameter": name}:
                return parameters[name]
            case {"tensor": name}:
                return state.tensors[name]
            case {"generator": digits}:
                saved = torch.tensor(list(bytes.fromhex(digits)), dtype=torch.uint8)
                return (own or torch.Generator()).set_state(saved)
            case {"dict": pairs}:
                own = own if isinstance(own, dict) else {}
                for key, value in ((decode(key), value) for key, value in pairs if value != {}):
                    own[key] = decode(value, own.get(key))
                return own
            case {"optimizer": attributes}:
                groups = vars(own).get("param_groups", [])
                found = decode(attributes, vars(own) | {"param_groups": dict(enumerate(groups))})
                vars(own).update({k: v for k, v in found.items() if k != "param_groups"})
                return own
            case {"maxlen": longest}:
                sequence = next(name for name in SEQUENCES if name in node)
                has_own = isinstance(own, list | tuple) and len(own) == len(node[sequence])
                items = [
                    decode(item, own[n] if has_own else None)
                    for n, item in enumerate(node[sequence])
                ]
                return deque(items, longest) if sequence == "deque" else SEQUENCES[sequence](items)
            case {"class": name, "attributes": attributes} if _helper_class(optimizer, name):
                kind: Any = _helper_class(optimizer, name)
                helper = own if type(own) is kind else object.__new__(kind)
                decode(attributes, vars(helper))
                return helper
            case {"unsaved": name} | {"class": name} if own is None:
                raise UserError(
                    f"The optimizer's state had a {name}, which a checkpoint cannot hold, so the "
                    "run cannot resume. Keep it in tensors, numbers and text, or in lists and "
                    "dicts of them."
                )
            case dict():
                return own
        return node

    decode(state.outline, optimizer)
