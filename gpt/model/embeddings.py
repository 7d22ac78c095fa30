"""The two ends of the model: from token ids to vectors, and from vectors to logits."""

from torch import nn

from gpt.config import ModelConfig
from gpt.model.registry import register


class Table(nn.Embedding):
    def reset_parameters(self) -> None:
        if not self.weight.is_meta:  # drawing there would load torch's compiler
            super().reset_parameters()


@register("embedding", "table")
class TokenTable(Table):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.vocab_size, config.emb_dim)


@register("head", "linear")
class LinearHead(nn.Linear):
    def __init__(self, config: ModelConfig, bias: bool = False) -> None:
        super().__init__(config.emb_dim, config.vocab_size, bias)
