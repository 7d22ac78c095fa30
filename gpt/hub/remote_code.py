"""What transformers needs around our GPT. An export bundles this with the model's own modules."""

from typing import Any

from torch import Tensor, arange, nn
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from gpt.model.transformer import GPT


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
        self.model = GPT(config)
        self.post_init()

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
        if use_cache and cache is None:
            cache = DynamicCache()
        mask = None
        if attention_mask is not None:
            keys = arange(attention_mask.size(1), device=input_ids.device)
            queries = keys[-input_ids.size(1) :, None]
            # Padding attends to itself, so that no row of the mask is empty.
            mask = (keys < queries) & attention_mask[:, None, None].bool() | (keys == queries)
        logits = self.model.logits(self.model.features(input_ids, cache, position_ids, mask))

        loss = None
        if labels is not None:
            loss = nn.functional.cross_entropy(logits[:, :-1].float().mT, labels[:, 1:])
        return CausalLMOutputWithPast(loss, logits, cache)
