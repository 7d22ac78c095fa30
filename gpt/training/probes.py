"""Look inside the model, in a pass of its own that leaves the training step as it is."""

import torch
from torch import Tensor

from gpt.model.objective import Objective
from gpt.model.passes import gradients, measuring, without_reentry
from gpt.model.transformer import GPT
from gpt.records.metrics import LayerProbe
from gpt.training.devices.device import Device


def probe(model: GPT, batch: Tensor, device: Device) -> list[LayerProbe]:
    """Each block's output and gradient on `batch`, eagerly in fp32 and without dropout."""
    outputs: list[Tensor] = []
    hooks = [
        b.register_forward_hook(lambda _, __, x: outputs.append(x.clone())) for b in model.blocks
    ]
    batch = device.upload(batch)
    scale = torch.full((), 1 / batch[:, 1:].numel(), device=batch.device)
    with measuring(model), without_reentry():
        found = gradients(model, Objective(model)(batch, scale)[0])
    for hook in hooks:
        hook.remove()

    probes = []
    for number, output in enumerate(outputs):
        x = output.detach().cpu().double()  # an exploding stream overflows fp32 when squared
        squares = x.square().mean(-1)
        own = [tensor for name, tensor in found.items() if name.startswith(f"blocks.{number}.")]
        norm = torch.nn.utils.get_total_norm(own)
        probes.append(
            LayerProbe(
                rms=squares.mean().sqrt().item(),
                mean_over_rms=(x.mean(-1).abs() / squares.sqrt()).mean().item(),
                grad_norm=norm.item(),
            )
        )
    return probes
