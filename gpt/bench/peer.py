"""The peer: transformers' GPT-2, trained as fast as its own options allow."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from transformers import GPT2Config, GPT2LMHeadModel

from gpt.config import Config
from gpt.model.layouts import gpt2_settings
from gpt.training.devices.microbatch import microbatch_size, rank_share
from gpt.training.devices.world import World
from gpt.training.loop.step import without_all_reduce


class PeerObjective(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        settings = GPT2Config(**gpt2_settings(config.model), attn_implementation="sdpa")
        settings.update({"activation_function": "gelu_pytorch_tanh", "use_cache": False})
        self.model = GPT2LMHeadModel(settings)

    def forward(self, batch: Tensor) -> Tensor:
        logits = self.model(batch[:, :-1]).logits
        return F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())


class PeerTrainer:
    def __init__(self, config: Config, world: World) -> None:
        self.config, self.device = config.train, world.device
        size = microbatch_size(config, world.size, world.device)
        self.count = rank_share(config.train, world.size) // size
        self.objective: nn.Module = PeerObjective(config).to(self.device.target).train()
        self.parameters = list(self.objective.parameters())
        self.adamw = torch.optim.AdamW(self.parameters, self.config.learning_rate, fused=True)
        is_fp16 = self.device.precision == "fp16"
        self.scaler = torch.amp.GradScaler(self.device.target.type, enabled=is_fp16)
        if self.device.compiled:
            self.objective.compile(dynamic=False)
        if world.size > 1:
            self.objective = DistributedDataParallel(self.objective, gradient_as_bucket_view=True)

    def step(self, step: int, batch: Tensor, lr_factor: float) -> Tensor:
        for number, part in enumerate(self.device.upload(batch).chunk(self.count), 1):
            with without_all_reduce(self.objective) if number < self.count else nullcontext():
                with self.device.autocast():
                    loss = self.objective(part.clone())
                self.scaler.scale(loss / self.count).backward()
        self.scaler.unscale_(self.adamw)
        if self.config.clipping_max_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters, self.config.clipping_max_norm)
        self.adamw.param_groups[0]["lr"] = self.config.learning_rate * lr_factor
        self.scaler.step(self.adamw)
        self.scaler.update()
        self.adamw.zero_grad()
        return loss.detach()
