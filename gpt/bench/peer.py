"""The peers that --vs times: the GPT-2 of transformers and of nanoGPT, with their best options."""

import importlib
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from gpt.config import Config
from gpt.console import STDERR, library_output_to
from gpt.model.layouts import gpt2_settings
from gpt.model.loss import ALIGNMENT
from gpt.training.devices.microbatch import microbatch_size, rows_per_rank
from gpt.training.devices.world import World
from gpt.training.wrappers import without_all_reduce


class TransformersObjective(nn.Module):
    def __init__(self, config: Config) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        settings = GPT2Config(**gpt2_settings(config.model), attn_implementation="sdpa")
        settings.update({"activation_function": "gelu_pytorch_tanh", "use_cache": False})
        self.model = GPT2LMHeadModel(settings)

    def forward(self, batch: Tensor) -> Tensor:
        logits = self.model(batch[:, :-1]).logits
        return F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())


class NanoGPTObjective(nn.Module):
    def __init__(self, config: Config, folder: Path) -> None:
        super().__init__()
        sys.path.insert(0, str(folder))  # safe, because each peer has a process to itself
        nano = importlib.import_module("model")
        shape = config.model
        settings = nano.GPTConfig(
            block_size=shape.context_length,
            vocab_size=shape.vocab_size + -shape.vocab_size % ALIGNMENT,  # as nanoGPT pads its own
            n_layer=shape.n_layers,
            n_head=shape.n_heads,
            n_embd=shape.emb_dim,
            dropout=shape.drop_rate,
        )
        with library_output_to(STDERR):
            self.model = nano.GPT(settings)
        if not shape.tie_weights:
            self.model.lm_head.weight = nn.Parameter(self.model.lm_head.weight.detach().clone())

    def forward(self, batch: Tensor) -> Tensor:
        _, loss = self.model(batch[:, :-1].contiguous(), batch[:, 1:].contiguous())
        return loss


class PeerTrainer:
    def __init__(self, config: Config, world: World, peer: str = "transformers") -> None:
        self.config = config.train
        self.device = world.device
        size = microbatch_size(config, world.size, world.device)
        self.microbatches = rows_per_rank(config.train, world.size) // size
        self.objective: nn.Module = (
            TransformersObjective(config)
            if peer == "transformers"
            else NanoGPTObjective(config, Path(peer))
        )
        self.objective.to(self.device.target).train()
        self.parameters = list(self.objective.parameters())
        self.adamw = torch.optim.AdamW(self.parameters, self.config.learning_rate, fused=True)
        is_fp16 = self.device.precision == "fp16"
        self.scaler = torch.amp.GradScaler(self.device.target.type, enabled=is_fp16)
        if self.device.compiled:
            self.objective.compile(dynamic=False)
        if world.size > 1:
            self.objective = DistributedDataParallel(self.objective, gradient_as_bucket_view=True)

    def step(self, step: int, batch: Tensor, lr_factor: float) -> Tensor:
        count = self.microbatches
        for number, microbatch in enumerate(self.device.upload(batch).chunk(count), 1):
            with without_all_reduce(self.objective) if number < count else nullcontext():
                with self.device.autocast():
                    loss = self.objective(microbatch.clone())
                self.scaler.scale(loss / count).backward()
        self.scaler.unscale_(self.adamw)
        if self.config.clipping_max_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters, self.config.clipping_max_norm)
        self.adamw.param_groups[0]["lr"] = self.config.learning_rate * lr_factor
        self.scaler.step(self.adamw)
        self.scaler.update()
        self.adamw.zero_grad()
        return loss.detach()
