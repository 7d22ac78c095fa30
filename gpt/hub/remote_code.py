"""What transformers needs around our GPT. An export bundles this with the model's own modules."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import cached_file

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
    keys_to_ignore_at_inference = ("cache", "past_key_values")
    attribute_map = {  # noqa: RUF012
        "hidden_size": "emb_dim",
        "max_position_embeddings": "context_length",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    }


class GptlabForCausalLM(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    config_class = GptlabConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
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
        self.ends, self.gradient_checkpointing = ["token_embedding", "head"], False
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Parts have set their own. This gives back the buffers that loading has emptied."""
        for name, original in self.unsaved.items():
            if (buffer := self.model.get_buffer(name)) is not original:
                buffer.data = original.to(buffer.device)

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        if self.config.is_incremental:
            return super().prepare_inputs_for_generation(
                input_ids, attention_mask=attention_mask, inputs_embeds=inputs_embeds, **options
            )
        if inputs_embeds is None:
            return {"input_ids": input_ids, "attention_mask": attention_mask}
        whole = torch.cat([inputs_embeds, self.model.token_embedding(input_ids)], 1)
        return {"inputs_embeds": whole, "attention_mask": attention_mask}

    def get_input_embeddings(self) -> nn.Module:
        return self.model.get_submodule(self.ends[0])

    def set_input_embeddings(self, layer: nn.Module) -> None:
        self.model.set_submodule(self.ends[0], layer)

    def get_output_embeddings(self) -> nn.Module | None:
        """A tied model has none apart from its input's."""
        return None if self.model.head is None else self.model.get_submodule(self.ends[1])

    def set_output_embeddings(self, layer: nn.Module) -> None:
        self.model.set_submodule(self.ends[1], layer)

    def resize_token_embeddings(self, *sizes: Any, **options: Any) -> nn.Module:
        """In a part of several layers, the one with a row for each token is resized."""
        outer = self.ends
        self.ends = [self._layer_of_tokens(name) for name in outer]
        try:
            resized = super().resize_token_embeddings(*sizes, **options)
        finally:
            self.ends = outer
        self.generation_config.suppress_tokens = None  # the spare ids may be the new tokens'
        vars(self.model.config)["vocab_size"] = self.config.vocab_size
        return resized

    def _layer_of_tokens(self, name: str) -> str:
        if (part := getattr(self.model, name)) is None:
            return name
        layers = [
            (place, type(layer).forward)
            for place, layer in part.named_modules(prefix=name)
            if isinstance(layer, nn.Embedding | nn.Linear)
            and len(layer.weight) == self.config.vocab_size
        ]
        rows = [t for t in part.parameters() if self.config.vocab_size in t.shape]
        own = {id(t) for place, _ in layers for t in self.model.get_submodule(place).parameters()}
        if (
            len(layers) != 1
            or {*map(id, rows)} - own
            or layers[0][1] not in (nn.Embedding.forward, nn.Linear.forward)
        ):
            raise NotImplementedError(f"This model's {name} has no one plain layer to resize.")
        return layers[0][0]

    def save_pretrained(self, save_directory: Any, *more: Any, **options: Any) -> Any:
        """With the file from which gptlab reads the author's own parts."""
        saved = super().save_pretrained(save_directory, *more, **options)
        if self.config.gptlab.get("parts") and self.name_or_path:
            with suppress(OSError):  # it is there already, or its folder is gone
                shutil.copy(str(cached_file(self.name_or_path, "parts.py")), save_directory)
        return saved

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,  # the cache's name in earlier versions of transformers
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        **for_the_loss: Any,
    ) -> CausalLMOutputWithPast | tuple[Any, ...]:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Give either input_ids or inputs_embeds.")
        inputs: Any = inputs_embeds if input_ids is None else input_ids
        is_recomputed, states = self.gradient_checkpointing and self.training, []
        wants_states = (
            self.config.output_hidden_states
            if output_hidden_states is None
            else output_hidden_states
        )

        def run_block(block: nn.Module, x: Tensor, context: Any) -> Tensor:
            if wants_states:
                states.append(x)
            # The reentrant kind would lose the gradients of what blocks share through the context.
            return (
                checkpoint(block, x, context, use_reentrant=False)
                if is_recomputed
                else block(x, context)
            )

        cache, mask, order = past_key_values if cache is None else cache, None, None
        if is_recomputed or not self.config.is_incremental:
            cache = None
        elif use_cache and cache is None:
            cache = DynamicCache()
        if not self.config.is_incremental:
            # Its parts know of no mask, so a row's padding moves to its end, where none sees it.
            position_ids = None
            if attention_mask is not None:
                order = attention_mask.long().argsort(dim=1, descending=True, stable=True)
        elif attention_mask is not None:
            mask = _causal_mask(attention_mask, inputs.size(1))

        inputs = _reordered(inputs, order)
        embeddings = inputs if input_ids is None else self.model.token_embedding(inputs)
        features = self.model.features_of(embeddings, cache, position_ids, mask, run_block)
        back = None if order is None else order.argsort(1)
        logits, loss = _reordered(self.model.logits(features), back), None
        if labels is not None:
            loss = self.loss_function(logits.contiguous(), labels, logits.size(-1), **for_the_loss)
        hidden = tuple(_reordered(x, back) for x in [*states, features]) if wants_states else None
        output = CausalLMOutputWithPast(loss, logits, cache, hidden)
        return output.to_tuple() if return_dict is False else output


def _reordered(rows: Tensor, order: Tensor | None) -> Tensor:
    """Each row's tokens in that row's order."""
    return (
        rows if order is None else rows[torch.arange(len(rows), device=rows.device)[:, None], order]
    )


def _causal_mask(attention_mask: Tensor, length: int) -> Tensor:
    keys = torch.arange(attention_mask.size(1), device=attention_mask.device)
    queries = keys[-length:, None]
    # Padding attends to itself, so that no row of the mask is empty.
    return (keys < queries) & attention_mask[:, None, None].bool() | (keys == queries)
