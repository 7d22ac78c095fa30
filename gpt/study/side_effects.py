"""What else changes when an arm replaces one of the baseline's parts."""

import ast
import inspect
from collections.abc import Iterator
from typing import NamedTuple

from gpt.config import Config
from gpt.config.choice import NETWORK_KINDS, PART_KEYS
from gpt.model.build import build_model, follows_init
from gpt.model.registry import REGISTRY, factory_of, is_ours
from gpt.model.roles import Role, roles
from gpt.model.size import count_parameters
from gpt.optim.groups import count_matrices
from gpt.parts.definitions import reachable_definitions
from gpt.parts.provenance import PACKAGE
from gpt.parts.syntax import strings_in
from gpt.parts.tiny_model import tiny_config
from gpt.study.trials import Variant
from gpt.training.part_checks import ALONE, optimizer_process_group
from gpt.training.unread_settings import DEFAULTS, READERS, ignored_settings, value_of

# A part may ignore these without stopping the run, since something else reads them.
SHARED_SETTINGS = {"model.n_heads": ("attention",), "model.drop_rate": ("attention", "block")}
SETTINGS = SHARED_SETTINGS | {key: readers.kinds[:1] for key, readers in READERS.items()}
SETTINGS |= {"model.bias": ("attention", "feed_forward")}
# These reach a part under another name.
OTHER_NAMES = {"n_kv_heads": "kv_heads", "n_heads": "head_dim", "norm_eps": "eps"}
# These reach an optimizer through its groups.
GROUP_SETTINGS = (
    "train.embedding_learning_rate",
    "train.head_learning_rate",
    "train.weight_decay_on",
)


class Weights(NamedTuple):
    """Counts of the weights in all of a model's parts of one kind."""

    biases: int
    muon_matrices: int
    custom_inits: int
    output_layers: int


def side_effects(arm: Variant, baseline: Variant) -> list[str]:
    ours = arm.config
    theirs = baseline.config
    replaced = [kind for kind in PART_KEYS if _identity(kind, ours) != _identity(kind, theirs)]
    effects = []
    for kind in replaced:
        part = f"{PART_KEYS[kind]} {ours.choices[kind]}"
        if ours.choices[kind] in REGISTRY[kind] and not is_ours(kind, ours.choices[kind]):
            effects.append(f"{part} is the user's own, and not the shipped part of that name")
        effects += [f"{part} {effect}" for effect in _of_settings(kind, arm, baseline)]
        if kind in NETWORK_KINDS and ours.model.n_layers == theirs.model.n_layers:
            effects += [f"{part} {effect}" for effect in _of_weights(kind, ours, theirs)]
    change = count_parameters(ours.model) - count_parameters(theirs.model)
    if change and not set(replaced).isdisjoint(NETWORK_KINDS):
        direction = "more" if change > 0 else "fewer"
        effects.append(f"the model has {abs(change):,} {direction} parameters")
    return effects


def _identity(kind: str, config: Config) -> object:
    """The name is not enough, as two arms may import different parts that share one."""
    choice = config.choices[kind]
    code = getattr(getattr(factory_of(kind, choice), "__init__", None), "__code__", None)
    return str(choice), is_ours(kind, choice), code and code.co_filename


def _of_settings(kind: str, arm: Variant, baseline: Variant) -> Iterator[str]:
    lost = _settings_read(kind, baseline) - _settings_read(kind, arm)
    if not is_ours(kind, arm.config.choices[kind]):
        with optimizer_process_group(arm.config, ALONE):
            ignored = ignored_settings(arm.config, ALONE)
        lost |= {key for key in ignored if kind in READERS[key].kinds}
    # A switch that is off, as it is by default, asks for nothing.
    values = {key: value_of(arm.config, key) for key in sorted(lost)}
    asked = [
        k for k, v in values.items() if v != value_of(DEFAULTS, k) or v not in (None, 0, "pre")
    ]
    if asked:
        yield "ignores " + ", ".join(f"{key} ({values[key]})" for key in asked)
    own = arm.config.choices[kind].options
    dropped = [name for name in baseline.config.choices[kind].options if name not in own]
    if dropped:
        yield f"goes without the baseline's options: {', '.join(dropped)}"


def _settings_read(kind: str, variant: Variant) -> set[str]:
    """The settings that the source of the part or of its base classes mentions."""
    choice = variant.config.choices[kind]
    part = [(kind, str(choice))]
    shipped = part if is_ours(kind, choice) else []
    own = [] if shipped else part
    definitions = reachable_definitions(variant.spec.code, PACKAGE, own, shipped, entry_points=())
    factory = factory_of(kind, choice)
    classes = {base.__name__ for base in getattr(factory, "__mro__", ())}
    ours = ast.parse("\n".join(definitions.package.values())).body
    trees = [*definitions.own_trees(), *(s for s in ours if getattr(s, "name", "") in classes)]

    words = {word for tree in trees for word in strings_in(tree)}
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            words.add(node.attr)
    words |= set(inspect.signature(factory).parameters) & {"eps", "weight_decay"}
    read = set()
    for key, kinds in SETTINGS.items():
        name = key.partition(".")[2]
        if kind in kinds and key not in GROUP_SETTINGS and words & {name, OTHER_NAMES.get(name)}:
            read.add(key)
    return read


def _of_weights(kind: str, ours: Config, theirs: Config) -> Iterator[str]:
    new, old = _weights(kind, ours), _weights(kind, theirs)
    if bool(new.biases) != bool(old.biases):
        yield "has biases" if new.biases else "has no biases"
    if new.muon_matrices != old.muon_matrices and ours.train.optimizer == "muon":
        effect = f"gives Muon {new.muon_matrices} matrices in place of {old.muon_matrices}"
        if not is_ours(kind, ours.choices[kind]):
            effect += ". If one layer holds several, such as a fused QKV, say so in `stacked`"
        yield effect
    if new.custom_inits > old.custom_inits:
        yield f"has {new.custom_inits} matrices that do not follow model.init"
    scales_outputs = ours.model.zero_init or ours.model.init == "gpt2"
    if scales_outputs and new.output_layers != old.output_layers:
        yield (
            f"has {new.output_layers} layers in place of {old.output_layers} that start "
            f"{'at zero' if ours.model.zero_init else 'smaller'}"
        )


def _weights(kind: str, config: Config) -> Weights:
    """A block's weights include those of the parts inside it."""

    def is_in_part(role: Role) -> bool:
        return role.kind == kind or (kind == "block" and role.name.startswith("blocks."))

    found = list(filter(is_in_part, roles(build_model(tiny_config(config.model), 0))))
    matrices = [role for role in found if role.is_matrix]
    return Weights(
        biases=sum(role.is_bias for role in found),
        muon_matrices=sum(map(count_matrices, found)),
        custom_inits=sum(not follows_init(role) for role in matrices),
        output_layers=sum(role.is_output for role in matrices),
    )
