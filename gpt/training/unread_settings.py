"""Stop a run that would drop one of its settings in silence."""

import ast
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpt.config import Config
from gpt.config.choice import PART_KEYS
from gpt.config.loading import Setting, names_a_part, part_key
from gpt.data.batches import Batch
from gpt.errors import UserError
from gpt.model.build import build_model
from gpt.model.objective import Objective
from gpt.model.passes import fixed_ids
from gpt.model.registry import kind_of
from gpt.model.seeding import seeded
from gpt.optim.schedule import Schedule
from gpt.parts.checks.probing import TRAINING_LENGTH
from gpt.parts.code import Code
from gpt.parts.tiny_model import tiny_config
from gpt.training.code_identity import definitions_of
from gpt.training.devices.world import World
from gpt.training.optimizer_checks import trial
from gpt.training.spec import own_kinds


class Readers(NamedTuple):
    kinds: tuple[str, ...]
    """Of the parts that are meant to read a setting."""
    only: str | None = None
    """The shipped part that reads it, if the others of its kind do not."""


# The settings that are left to a part. gptlab itself acts on the rest.
READERS = {
    "model.attention": Readers(("block",)),
    "model.feed_forward": Readers(("block",)),
    "model.norm_placement": Readers(("block",)),
    "model.n_kv_heads": Readers(("attention", "block")),
    "model.qkv_bias": Readers(("attention", "block")),
    "model.qk_norm": Readers(("attention", "block")),
    "model.bias": Readers(("attention", "feed_forward", "block")),
    "model.norm_eps": Readers(("norm",)),
    "model.rotary_base": Readers(("positions",), "rotary"),
    "train.adam_beta1": Readers(("optimizer",)),
    "train.adam_beta2": Readers(("optimizer",)),
    "train.muon_learning_rate": Readers(("optimizer",), "muon"),
    "train.muon_momentum": Readers(("optimizer",), "muon"),
    "train.embedding_learning_rate": Readers(("optimizer",)),
    "train.head_learning_rate": Readers(("optimizer",)),
    "train.weight_decay": Readers(("optimizer",)),
    "train.weight_decay_on": Readers(("optimizer",)),
    "train.decay_fraction": Readers(("schedule",), "warmup_hold_decay"),
    "train.final_lr_fraction": Readers(("schedule",)),
}
DEFAULTS = Config()


def ignored_settings(config: Config, world: World) -> dict[str, list[str]]:
    """Those whose defaults would give the same run, with the user's parts that are to blame.

    Every rank has to call it.
    """
    own, ignored = own_kinds(config), {}
    for key, readers in READERS.items():
        parts = [f"{PART_KEYS[k]} {config.choices[k]}" for k in readers.kinds if k in own]
        if parts and _is_set(config, key) and not _matters(config, key, world):
            ignored[key] = parts
    return ignored


def check_own_parts(config: Config, code: Code, world: World) -> None:
    """A setting that the user's code does read may matter only later than a trial can tell."""
    ignored = ignored_settings(config, world)
    named = settings_named_in(definitions_of(config, code).own_trees()) if ignored else set()
    unread = [key for key in ignored if key.partition(".")[2] not in named]
    for key in ignored.keys() - unread:
        world.say(f"{' and '.join(ignored[key])} reads {key}, but a trial shows no effect of it.")
    if unread:
        blamed = {part for key in unread for part in ignored[key]}
        values = ", ".join(f"{key} is {_shown(value_of(config, key))}" for key in unread)
        defaults = ", ".join(f"{key}: {_shown(value_of(DEFAULTS, key))}" for key in unread)
        them = "it" if len(unread) == 1 else "them"
        parts = " and ".join(sorted(blamed))
        raise UserError(
            f"{values}, but {parts} would ignore {them}. Make your part follow "
            f"{them}, or go back to the default ({defaults}). In a study, do that for the baseline "
            "too, so that the arms differ in the part alone."
        )


def check_shipped_parts(config: Config, settings: Sequence[Setting]) -> None:
    """Refuse a setting of one shipped part that is given beside another.

    It may be left over from a base whose part was swapped later, or be in a file that lists every
    setting, as a run's config.yaml does.
    """
    origins = list(dict.fromkeys(setting.origin for setting in settings))
    own = own_kinds(config)
    for key, ((kind, *_), only) in READERS.items():
        given = [setting.origin for setting in settings if setting.key == key]
        choice = config.choices[kind]
        if only in (None, choice) or kind in own or not given or not _is_set(config, key):
            continue
        chosen = [
            s.origin for s in settings if names_a_part(s) and part_key(s.key) == PART_KEYS[kind]
        ]
        is_left_over = chosen and origins.index(chosen[-1]) > origins.index(given[-1])
        keys = {setting.key for setting in settings if setting.origin == given[-1]}
        lists_everything = {"train.collective_timeout", "data.max_epochs", "model.norm_eps"} <= keys
        if not is_left_over and not lists_everything:
            raise UserError(
                f"{given[-1]}: {key} is {value_of(config, key)}, but {PART_KEYS[kind]} {choice} "
                f"would ignore it. Set {PART_KEYS[kind]} to {only}, or leave {key} out."
            )


def settings_named_in(trees: Iterator[ast.Module]) -> set[str]:
    """The attributes that this code reads from something called a config."""
    return {
        node.attr
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and ast.unparse(node.value).lower().endswith(("config", "cfg", "conf"))
    }


def value_of(config: Config, key: str) -> Any:
    section, _, name = key.partition(".")
    return getattr(getattr(config, section), name)


def _is_set(config: Config, key: str) -> bool:
    """Whether it is at a value that asks for something other than its default."""
    value = value_of(config, key)
    if key in PART_KEYS.values() and value.options:
        return True
    same_as_default = {
        "model.n_kv_heads": value == config.model.n_heads,
        "train.embedding_learning_rate": value == config.train.learning_rate,
        "train.head_learning_rate": value == config.train.learning_rate or config.model.tie_weights,
        "train.weight_decay": value == 0,  # an optimizer that ignores it has no decay
        "train.weight_decay_on": config.train.weight_decay in (0, DEFAULTS.train.weight_decay),
    }
    return value != value_of(DEFAULTS, key) and not same_as_default.get(key)


def _matters(config: Config, key: str, world: World) -> bool:
    section, _, name = key.partition(".")
    if key in PART_KEYS.values():
        model = build_model(tiny_config(config.model), 0)
        return any(PART_KEYS.get(kind_of(module) or "") == key for module in model.modules())

    config = config.model_copy(update={"model": tiny_config(config.model)})
    default = getattr(config, section).model_copy(update={name: value_of(DEFAULTS, key)})
    other = config.model_copy(update={section: default})
    kind = READERS[key].kinds[0]
    result = _result(config, kind, world)
    try:
        return not all(map(torch.equal, result, _result(other, kind, world)))
    except Exception:  # the part refuses the default, so it has read the setting
        return True


def _result(config: Config, kind: str, world: World) -> list[Tensor]:
    """What a part of this kind has a say in."""
    if kind == "optimizer":
        return [*trial(config, world).trained]
    if kind == "schedule":
        return [torch.tensor(Schedule.of(config).sample_lr_factors())]

    model = build_model(config.model, 0).train()
    length = min(config.model.context_length, TRAINING_LENGTH)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.is_floating_point():
                with seeded(name):  # by name, so that the weights of both models get the same
                    weight.add_(torch.randn_like(weight), alpha=0.1)
        ids = fixed_ids(1, length + 1, config.model.vocab_size)
        with seeded("settings"):
            batch = Batch.from_sequences(ids)
            return [model(batch.inputs), Objective(model)(batch, torch.ones(()))[0]]


def _shown(value: Any) -> str:
    return "null" if value is None else str(value).lower()
