"""Our GPT with the inputs that transformers gives a model: padded, packed or after a cache."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

from gpt.model.embeddings import acts_as
from gpt.model.transformer import GPT


class Backbone(GPT):
    def __init__(self, settings: Any, config: Any) -> None:
        """`settings` is gptlab's config of the model, and `config` is that of transformers."""
        super().__init__(settings, config.gptlab["seed"])
        self.transformers_config = config
        self.gradient_checkpointing = False
        self.head_layers = self._head_layers()

    def _head_layers(self) -> list[str]:
        """The head's layer names. Empty unless the logits are a matmul with at most a tanh cap."""
        if self.cap.bound and self.cap.curve != "tanh":
            return []
        if self.head is None:
            return ["token_embedding"] if not hasattr(self.token_embedding, "bias") else []
        names = ["head"]
        if acts_as(self.head, nn.Sequential):
            names = [f"head.{name}" for name in self.head._modules]
        return names if acts_as(self.get_submodule(names[-1]), nn.Linear) else []

    def forward(self, *inputs: Any, **options: Any) -> Any:
        """Stops before the output layer, because TRL multiplies by that layer's weight itself."""
        if not self.head_layers:
            raise NotImplementedError(
                "This model's logits are not a linear layer's output with at most a tanh cap, so "
                "a trainer that computes them itself, as TRL's do, would get them wrong. Train it "
                "with transformers' Trainer. For its hidden states, load it with AutoModel."
            )
        first_layers = nn.Sequential(*map(self.get_submodule, self.head_layers[:-1]))
        return self.run(first_layers, *inputs, **options)

    def run(
        self,
        finish: Callable[[Tensor], Tensor],
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,  # the cache's name in earlier versions of transformers
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        **unused: Any,
    ) -> BaseModelOutputWithPast:
        """`finish` turns the final norm's output into the `last_hidden_state`."""
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Give either input_ids or inputs_embeds.")
        config = self.transformers_config
        inputs: Any = inputs_embeds if input_ids is None else input_ids
        cache = past_key_values if cache is None else cache
        if cache is not None and not config.is_incremental:
            raise NotImplementedError(
                "A part of this model cannot use a KV cache. Pass the whole sequence without one, "
                "as `generate` does. In place of prefix tuning, use prompt tuning or LoRA."
            )
        if output_hidden_states is None:
            output_hidden_states = config.output_hidden_states
        if use_cache is None:
            use_cache = not self.training
        # Recomputing a block would add its keys to the cache again.
        is_recomputed = self.gradient_checkpointing and self.training and cache is None
        if use_cache and cache is None and not is_recomputed:
            cache = DynamicCache()

        states_of = partial(self._states, finish, output_hidden_states, is_recomputed)
        past = 0 if cache is None else int(cache.get_seq_length())
        filled = None if cache is None else FilledCache(cache, past)
        if attention_mask is None and position_ids is None:
            states = states_of(inputs, filled if config.is_incremental else None)
        else:
            rows = Rows(inputs, past, attention_mask, position_ids)
            if config.is_incremental:
                states = states_of(inputs, filled, rows.positions, rows.mask())
            else:
                states = rows.run_apart(states_of, inputs)
        return BaseModelOutputWithPast(states[-1], cache, tuple(states[:-1]) or None)

    def _states(
        self,
        finish: Callable[[Tensor], Tensor],
        keeps_hidden: bool,
        is_recomputed: bool,
        inputs: Tensor,
        cache: Any = None,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> list[Tensor]:
        """The hidden states, if they are kept, and then the result of `finish`."""
        hidden = []

        def run_block(block: nn.Module, x: Tensor, context: Any) -> Tensor:
            if keeps_hidden:
                hidden.append(x)
            if not is_recomputed:
                return block(x, context)
            # The reentrant kind would lose the gradients of what blocks share through the context.
            return checkpoint(block, x, context, use_reentrant=False)

        ids = None if inputs.is_floating_point() else inputs
        embeddings = inputs if ids is None else self.token_embedding(ids)
        features = self.features_of(embeddings, cache, positions, mask, run_block, ids=ids)
        return [*hidden, features, finish(features)] if keeps_hidden else [finish(features)]


class FilledCache:
    """Wraps transformers' cache, so that parts do not see the unused slots of a static one."""

    def __init__(self, cache: Any, past: int) -> None:
        self.cache = cache
        self.past = past

    def update(self, keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        length = self.past + keys.size(2)
        keys, values = self.cache.update(keys, values, layer)
        return keys[:, :, :length], values[:, :, :length]

    def get_seq_length(self) -> int:
        return int(self.cache.get_seq_length())


class Rows:
    """Which of a batch's tokens are padding, and which example each of the others belongs to."""

    def __init__(
        self, inputs: Tensor, past: int, attention_mask: Tensor | None, position_ids: Tensor | None
    ) -> None:
        """The inputs follow `past` cached tokens, which every example of their row sees."""
        count, length = inputs.shape[:2]
        if attention_mask is None:
            attention_mask = torch.ones(count, past + length, device=inputs.device)
        if attention_mask.ndim != 2 or attention_mask.size(1) < past + length:
            raise ValueError(
                "attention_mask needs two dimensions, and a column for each cached or new token. "
                "Mark packed examples by position_ids that restart."
            )
        self.past = past
        self.is_real = attention_mask[:, : past + length].bool()
        if position_ids is None:
            position_ids = (self.is_real.cumsum(1) - 1).clamp(min=0)[:, past:]
        self.positions = position_ids.expand(count, length)

        # An example starts at a real token whose position is not above that of the last real one.
        is_real = self.is_real[:, past:]
        last_real = (is_real * torch.arange(length, device=inputs.device)).cummax(1).values
        starts = is_real[:, 1:] & (self.positions.gather(1, last_real).diff() <= 0)
        self.examples = F.pad(starts.cumsum(1), (1, 0))

    def mask(self) -> Tensor:
        """(B, 1, T, past + T), and true where a query may see a key."""
        keys = torch.arange(self.is_real.size(1), device=self.is_real.device)
        queries = keys[self.past :, None]
        same_example = self.examples[:, :, None] == self.examples[:, None]
        visible = F.pad(same_example, (self.past, 0), value=True) & self.is_real[:, None]
        # Padding attends to itself, so that no row of the mask is empty.
        return (visible & (keys < queries) | (keys == queries))[:, None]

    def run_apart(self, run: Callable[[Tensor], list[Tensor]], inputs: Tensor) -> list[Tensor]:
        """For parts that ignore the mask: run each example in its own row, padded on the right."""
        batches = self._batches()
        results = [run(inputs.flatten(0, 1)[indices]) for indices in batches]
        indices = torch.cat([batch.flatten() for batch in batches])
        sources = indices.new_zeros(self.is_real.numel() + 1)  # the last is for the index -1
        sources[indices] = torch.arange(len(indices), device=indices.device)
        sources = sources[:-1].view_as(self.is_real)
        return [torch.cat([x.flatten(0, 1) for x in state])[sources] for state in zip(*results)]

    def _batches(self) -> list[Tensor]:
        """Examples grouped by similar length, as indices into the flat inputs, padded with -1."""
        rows, columns = self.is_real.nonzero(as_tuple=True)
        row_starts = rows * self.is_real.size(1)
        owners = row_starts + self.examples[rows, columns]
        lengths = owners.unique_consecutive(return_counts=True)[1].tolist()
        counted = [position for length in lengths for position in range(length)]
        if self.positions[rows, columns].tolist() != counted:
            raise NotImplementedError(
                "This model needs position_ids that count each example's tokens from 0."
            )
        groups = defaultdict(list)
        for indices in (row_starts + columns).split(lengths):
            groups[len(indices).bit_length()].append(indices)
        return [pad_sequence(g, batch_first=True, padding_value=-1) for g in groups.values()]
