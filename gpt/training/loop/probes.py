"""Look inside the model, in a pass of its own that leaves the training step as it is."""

import torch
from torch import Tensor

from gpt.model.loss import head_loss
from gpt.model.transformer import GPT
from gpt.records.metrics import LayerProbe
from gpt.training.devices.device import Device


def probe(model: GPT, batch: Tensor, device: Device) -> list[LayerProbe]:
    """Each block's output and gradient on `batch`, eagerly in fp32 and without dropout."""
    outputs: list[Tensor] = []
    hooks = [b.register_forward_hook(lambda _, __, x: outputs.append(x)) for b in model.blocks]
    batch = device.upload(batch)
    features = model.eval().features(batch[:, :-1]).flatten(0, 1)
    model.train()
    for hook in hooks:
        hook.remove()

    scale = features.new_tensor(1 / len(features))
    targets, cap = batch[:, 1:].flatten(), model.config.logit_cap
    loss = head_loss(features, model.head_weight, targets, scale, torch.float32, 256, cap)
    # autograd.grad fills no .grad, so neither the optimizer nor DDP notices.
    gradients = iter(torch.autograd.grad(loss, list(model.blocks.parameters())))
    probes = []
    for block, output in zip(model.blocks, outputs):
        x = output.detach().cpu().double()  # an exploding stream overflows fp32 when squared
        squares = x.square().mean(-1)
        norm = torch.nn.utils.get_total_norm([next(gradients) for _ in block.parameters()])
        probes.append(
            LayerProbe(
                rms=squares.mean().sqrt().item(),
                mean_over_rms=(x.mean(-1).abs() / squares.sqrt()).mean().item(),
                grad_norm=norm.item(),
            )
        )
    return probes
