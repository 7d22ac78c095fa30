import torch
from torch import nn

import gpt


@gpt.register("norm", "lp")
class LpNorm(nn.Module):
    def __init__(self, width: int, eps: float, power: float = 1.0):
        super().__init__()
        self.eps, self.power = eps, power
        self.weight = nn.Parameter(1 + 0.1 * torch.randn(width))
        self.register_buffer("tilt", 1 + 0.1 * torch.rand(width), persistent=False)

    def forward(self, x):
        size = (x.abs().pow(self.power).mean(-1, keepdim=True) + self.eps) ** (1 / self.power)
        gpt.add_loss("size", 0.01 * size.mean())
        return x / size * self.weight * self.tilt


gpt.register("optimizer", "radam")(torch.optim.RAdam)
