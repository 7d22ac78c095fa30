"""What transformers needs around our GPT. An export bundles this with the model's own modules."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from gpt.config.choice import PART_KEYS, Choice
from gpt.model.transformer import GPT


class Settings(SimpleNamespace):
    """The model's config, as its parts know it from gptlab."""

    @property
    def head_dim(self) -> int:
        return self.emb_dim // self.n_heads

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    def model_copy(self, *, update: Mapping[str, Any] | None = None) -> "Settings":
        return Settings(**{**vars(self), **(update or {})})


class GptlabConfig(PretrainedConfig):  # type: ignore[misc]
    # Under "gpt2", a missing trust_remote_code would load the wrong model with only a warning.
    model_type = "gptlab"
    attribute_map = {  # noqa: RUF012
        "hidden_size": "emb_dim",
        "max_position_embeddings": "context_length",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    }


class GptlabForCausalLM(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    config_class = GptlabConfig
    base_model_prefix = "model"
    _no_split_modules = ("GPT",)

    def __init__(self, config: GptlabConfig) -> None:
        super().__init__(config)
        settings: Any = Settings(**{key: getattr(config, key) for key in config.gptlab["model"]})
        for key, value in vars(settings).items():
            if f"model.{key}" in PART_KEYS.values():
                setattr(settings, key, Choice.read(value))
        # transformers would build it without values, and lose those that are not among the weights.
        with torch.device("cpu"):
            self.model = GPT(settings, config.gptlab["seed"])
        saved = self.model.state_dict()
        self.unsaved = {name: b for name, b in self.model.named_buffers() if name not in saved}
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Parts have set their own. This gives back the buffers that loading has emptied."""
        for name, original in self.unsaved.items():
            if (buffer := self.model.get_buffer(name)) is not original:
                buffer.data = original.to(buffer.device)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **options: Any
    ) -> dict[str, Any]:
        if not self.config.is_incremental:
            return {"input_ids": input_ids, "attention_mask": attention_mask}
        return super().prepare_inputs_for_generation(
            input_ids, attention_mask=attention_mask, **options
        )

    def get_input_embeddings(self) -> nn.Module:
        return self.model.token_embedding

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,  # the cache's name in earlier versions of transformers
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        **unused: Any,
    ) -> CausalLMOutputWithPast:
        cache = past_key_values if cache is None else cache
        if self.config.is_incremental:
            cache = DynamicCache() if use_cache and cache is None else cache
            mask = (
                None if attention_mask is None else _causal_mask(attention_mask, input_ids.size(1))
            )
            logits = self.model.logits(self.model.features(input_ids, cache, position_ids, mask))
        else:
            logits, cache = self._without_padding(input_ids, attention_mask), None

        loss = None
        if labels is not None:
            loss = nn.functional.cross_entropy(logits[:, :-1].float().mT, labels[:, 1:])
        return CausalLMOutputWithPast(loss, logits, cache)

    def _without_padding(self, ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        """For parts that mix tokens on their own, and know of neither a cache nor a mask."""
        if attention_mask is None:
            return self.model(ids)
        # A row's padding moves to its end, where no real token sees it.
        order = attention_mask.long().argsort(dim=1, descending=True, stable=True)
        logits = self.model(ids.gather(1, order))
        return logits.take_along_dim(order.argsort(1)[..., None], 1)


def _causal_mask(attention_mask: Tensor, length: int) -> Tensor:
    keys = torch.arange(attention_mask.size(1), device=attention_mask.device)
    queries = keys[-length:, None]
    # Padding attends to itself, so that no row of the mask is empty.
    return (keys < queries) & attention_mask[:, None, None].bool() | (keys == queries)
