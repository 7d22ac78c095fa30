"""What transformers needs around our GPT. An export bundles this with the model's own modules."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import cached_file

from gpt.config.choice import PART_KEYS, Choice
from gpt.hub.backbone import Backbone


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
    pad_token_id = None
    keys_to_ignore_at_inference = ("cache", "past_key_values")


class GptlabPreTrainedModel(PreTrainedModel):  # type: ignore[misc]
    config_class = GptlabConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ("Backbone",)

    def __init__(self, config: GptlabConfig, *, has_head: bool = True) -> None:
        super().__init__(config)
        settings: Any = Settings(**{key: getattr(config, key) for key in config.gptlab["model"]})
        for key, value in vars(settings).items():
            if f"model.{key}" in PART_KEYS.values():
                setattr(settings, key, Choice.read(value))
        # On transformers' meta device, tensors that are not among the saved weights would be lost.
        with torch.device("cpu"):
            self.model = Backbone(settings, config)
        if not has_head:
            self.model.head = None
            self.model.head_layers = ["token_embedding"]
        if settings.logit_cap_curve == "tanh":
            config.final_logit_softcapping = settings.logit_cap  # TRL applies the cap itself
        saved = self.model.state_dict()
        self.unsaved = {name: b for name, b in self.model.named_buffers() if name not in saved}
        head_layers = self.model.head_layers or [self._head_name()]
        self.ends = ["token_embedding", head_layers[-1]]  # the input and the output layer
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Parts initialise themselves. This restores the buffers that loading has emptied."""
        for name, original in self.unsaved.items():
            buffer = self.model.get_buffer(name)
            if buffer is not original:
                buffer.data = original.to(buffer.device)
        if module is getattr(self, "score", None):
            super()._init_weights(module)

    def _head_name(self) -> str:
        return "token_embedding" if self.model.head is None else "head"

    def get_decoder(self) -> nn.Module:
        return self.model

    def get_input_embeddings(self) -> nn.Module:
        return self.model.get_submodule(self.ends[0])

    def set_input_embeddings(self, layer: nn.Module) -> None:
        self.model.set_submodule(self.ends[0], layer)

    @property
    def embeddings(self) -> nn.Module:
        """PEFT's prompt tuning looks here. Its guess would be the first layer of the embedding."""
        return nn.ModuleDict({"word_embeddings": self.get_input_embeddings()})

    def resize_token_embeddings(self, *sizes: Any, **options: Any) -> nn.Module:
        """In a part of several layers, the one with a row for each token is resized."""
        outer = self.ends
        self.ends = [self._layer_of_tokens(name) for name in ("token_embedding", self._head_name())]
        try:
            resized = super().resize_token_embeddings(*sizes, **options)
        finally:
            self.ends = outer
        vars(self.model.config)["vocab_size"] = self.config.vocab_size
        return resized

    def _layer_of_tokens(self, name: str) -> str:
        part = getattr(self.model, name)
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
            raise NotImplementedError(f"This model's {name} has no single plain layer to resize.")
        return layers[0][0]

    def save_pretrained(self, save_directory: Any, *more: Any, **options: Any) -> Any:
        """Also copies parts.py, from which gptlab reads the author's own parts."""
        saved = super().save_pretrained(save_directory, *more, **options)
        if self.config.gptlab.get("parts") and self.name_or_path:
            with suppress(OSError):  # it is there already, or its folder is gone
                shutil.copy(str(cached_file(self.name_or_path, "parts.py")), save_directory)
        return saved


class GptlabModel(GptlabPreTrainedModel):
    """Without the head."""

    _keys_to_ignore_on_load_unexpected = (r"^model\.head\.",)

    def __init__(self, config: GptlabConfig) -> None:
        super().__init__(config, has_head=False)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        return_dict: bool | None = None,
        **options: Any,
    ) -> Any:
        output = self.model(input_ids, attention_mask, position_ids, **options)
        return output.to_tuple() if return_dict is False else output


class GptlabForSequenceClassification(GenericForSequenceClassification, GptlabModel):  # type: ignore[misc]
    def __init__(self, config: GptlabConfig) -> None:
        GptlabModel.__init__(self, config)  # the generic one would ask again to trust this code
        self.num_labels = config.num_labels
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)


class GptlabForCausalLM(GptlabPreTrainedModel, GenerationMixin):  # type: ignore[misc]
    def get_output_embeddings(self) -> nn.Module:
        """The head's last layer, or a tied model's embedding."""
        layer = self.model.get_submodule(self.ends[1])
        if not hasattr(layer, "bias"):
            vars(layer)["bias"] = None  # callers take it for a linear layer
        return layer

    def set_output_embeddings(self, layer: nn.Module) -> None:
        self.model.set_submodule(self.ends[1], layer)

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

    def create_masks_for_generate(self, attention_mask: Tensor | None, **unused: Any) -> Any:
        """With a static cache too, the model makes its own mask from this one."""
        return attention_mask

    def _valid_auto_compile_criteria(self, *unused: Any, **more: Any) -> bool:
        """Parts see only the filled slots of a static cache, so every step has other shapes."""
        return False

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        return_dict: bool | None = None,
        **options: Any,
    ) -> CausalLMOutputWithPast | tuple[Any, ...]:
        inputs = input_ids, attention_mask, position_ids, cache, past_key_values, inputs_embeds
        states = self.model.run(self.model.logits, *inputs, use_cache, **options)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = states.last_hidden_state[:, kept]
        loss = None
        if labels is not None:
            loss = self.loss_function(logits.contiguous(), labels, logits.size(-1), **options)
        cache = states.get("cache", states.get("past_key_values"))
        output = CausalLMOutputWithPast(loss, logits, cache, states.hidden_states)
        return output.to_tuple() if return_dict is False else output
