"""The weights that a run starts from: new ones, or those of `train.init_from`."""

from gpt.config import Config, ModelConfig
from gpt.errors import UserError
from gpt.inference.loading import load_model
from gpt.model.build import build_model, nudge
from gpt.model.transformer import GPT
from gpt.model.weights import assemble
from gpt.records.checkpoint import newest_manifest
from gpt.records.run_folder import RunFolder
from gpt.training.devices.world import World

# These describe how a model is trained, and not what its weights compute.
NOT_INHERITED = {"drop_rate", "init", "zero_init"}


def inherit(config: Config, source: ModelConfig | None = None) -> Config:
    """Fill in the model's keys that the user left out from the model that it starts from."""
    if config.train.init_from is None:
        return config
    source = source or load_model(config.train.init_from).model.config
    return config.updated(
        model=source.model_dump(exclude=config.model.model_fields_set | NOT_INHERITED)
    )


def inherit_in_run(config: Config, folder: RunFolder, world: World) -> Config:
    """Once a run has a checkpoint, it no longer needs the model that it started from."""
    if config.train.init_from is None:
        return config
    earlier = next(filter(None, world.gather(newest_manifest(folder))), None)
    return world.agree(lambda: inherit(config, earlier.config.model if earlier else None))


def initial_model(config: Config) -> GPT:
    name, seed = config.train.init_from, config.train.seed
    model = _pretrained(config, name) if name else build_model(config.model, seed)
    return nudge(model, seed) if config.train.nudge else model


def _pretrained(config: Config, name: str) -> GPT:
    source = load_model(name)
    for key, ours, theirs in [
        ("data.tokenizer", config.data.tokenizer, source.tokenizer),
        ("model.n_heads", config.model.n_heads, source.model.config.n_heads),
    ]:
        if ours != theirs:
            raise UserError(f"{key} is {ours}, but that of {name} is {theirs}. Set it to {theirs}.")
    weights = source.model.state_dict()
    if (positions := weights.get("position_embedding.weight")) is not None:
        weights["position_embedding.weight"] = positions[: config.model.context_length].clone()
    return assemble(config.model, weights, name)
