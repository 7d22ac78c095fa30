"""The choices that are made for a GPU, checked by describing one to torch."""

import sysconfig

import pytest
import torch
from support.processes import gptlab
from support.runs import train

from gpt.config import TrainConfig
from gpt.errors import UserError
from gpt.training.device import open_device


@pytest.fixture
def pretend(monkeypatch):
    def describe(name="NVIDIA A100-SXM4-40GB", capability=(8, 0)):
        answers = {"is_available": True, "device_count": 2, "set_device": None}
        answers |= {"get_device_name": name, "get_device_capability": capability}
        for function, answer in answers.items():
            monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)

    yield describe
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize(
    ("name", "capability", "precision", "tflops"),
    [
        ("NVIDIA A100-SXM4-40GB", (8, 0), "bf16", 312),
        ("NVIDIA A10", (8, 6), "bf16", 125),
        ("NVIDIA H100 80GB HBM3", (9, 0), "bf16", 989),
        ("NVIDIA H100 PCIe", (9, 0), "bf16", 756),
        ("Tesla V100-SXM2-16GB", (7, 0), "fp16", 125),
    ],
)
def test_precision_and_peak_follow_the_gpu(pretend, name, capability, precision, tflops):
    pretend(name, capability)
    device = open_device(TrainConfig())
    assert (device.precision, device.compiled) == (precision, True)
    assert device.mfu(tflops * 1e12 / 2) == pytest.approx(0.5)
    assert torch.backends.cuda.matmul.allow_tf32


def test_more_ranks_than_gpus_is_refused(pretend):
    pretend()
    with pytest.raises(UserError, match="nproc_per_node=2"):
        open_device(TrainConfig(), local_rank=2)


@pytest.mark.parametrize("remedy", ["build-essential", "python3-dev"])
def test_without_a_compiler_auto_runs_eagerly_and_true_refuses(pretend, monkeypatch, remedy):
    pretend()
    if remedy == "build-essential":
        monkeypatch.setenv("CC", "no-such-compiler")
    else:
        monkeypatch.setattr(sysconfig, "get_path", lambda name: "nowhere")
    device = open_device(TrainConfig())
    assert not device.compiled
    assert remedy in device.notes[0]
    with pytest.raises(UserError, match=remedy):
        open_device(TrainConfig(compile=True))


def test_cuda_never_falls_back_to_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    train("run", train__device="cuda").refused("finds no GPU", "train.device=cpu")
    gptlab("gpus").refused("nvidia-smi")
