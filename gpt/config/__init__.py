"""The settings of a run, and reading them from YAML. Nothing here imports torch."""

from gpt.config.loading import load_config
from gpt.config.schema import Config, DataConfig, ModelConfig, Slice, TrainConfig

__all__ = ["Config", "DataConfig", "ModelConfig", "Slice", "TrainConfig", "load_config"]
