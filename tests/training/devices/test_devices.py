"""The choices that are made for a GPU, checked by describing one to torch."""

import os
import socket
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.processes import gptlab
from support.runs import assert_close_runs, report, resolved, train
from torch.utils._python_dispatch import TorchDispatchMode

from gpt.config import ModelConfig, TrainConfig, load_config
from gpt.errors import UserError
from gpt.model import loss
from gpt.model.grouped import group_ends
from gpt.optim.schedule import Schedule
from gpt.training.devices import world
from gpt.training.devices.device import choose_device, open_device
from gpt.training.devices.microbatch import microbatch_size
from gpt.training.forecast import Machine


@pytest.fixture
def pretend(monkeypatch):
    def describe(name="NVIDIA A100-SXM4-40GB", capability=(8, 0), gib=39, multiprocessors=108):
        answers = {"is_available": True, "device_count": 2, "set_device": None}
        answers |= {"get_device_name": name, "get_device_capability": capability}
        properties = SimpleNamespace(
            total_memory=gib * 2**30, multi_processor_count=multiprocessors
        )
        answers["get_device_properties"] = properties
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


@pytest.mark.parametrize(("precision", "has_tf32"), [("fp32", False), ("tf32", True)])
def test_fp32_means_fp32_and_tf32_is_a_choice(pretend, precision, has_tf32):
    pretend()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = not has_tf32
    assert open_device(TrainConfig(precision=precision)).dtype == torch.float32
    assert torch.backends.cuda.matmul.allow_tf32 == torch.backends.cudnn.allow_tf32 == has_tf32
    pretend("Tesla T4", (7, 5))
    with pytest.raises(UserError, match="Ampere"):
        open_device(TrainConfig(precision="tf32"))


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
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    train("run", train__device="cuda").refused("finds no GPU", "train.device=cpu")
    gptlab("gpus").refused("nvidia-smi")


def test_a_torch_without_cuda_is_not_blamed_on_the_driver(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    for result in (train("run", train__device="cuda"), gptlab("gpus")):
        assert "driver" not in result.refused("built without CUDA", "uv pip install").err


def test_cublas_is_left_at_its_defaults(pretend, monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    pretend()
    open_device(TrainConfig())
    assert "CUBLAS_WORKSPACE_CONFIG" not in os.environ


@pytest.mark.parametrize(
    ("gib", "multiprocessors", "ranks", "size"),
    [
        (39, 108, 8, 12),
        (39, 108, 1, 32),
        (79, 132, 1, 32),
        (79, 132, 2, 48),
        (79, 132, 8, 12),
        (139, 132, 1, 96),
        (15, 40, 1, 6),
        (8, 40, 1, 2),
        (2, 40, 1, 1),
    ],
)
def test_the_automatic_microbatch_follows_the_gpu(pretend, gib, multiprocessors, ranks, size):
    pretend(gib=gib, multiprocessors=multiprocessors)
    config = load_config("8xa100m40-base")
    assert microbatch_size(config, ranks, choose_device(config.train)) == size


def test_the_automatic_microbatch_is_recorded_and_changes_no_result():
    train("auto", train__microbatch_size="Auto", train__batch_size=32).ok()
    train("whole", train__microbatch_size=32, train__batch_size=32).ok()
    assert [report(run)["microbatch_size"] for run in ("auto", "whole")] == [8, 32]
    assert_close_runs("auto", "whole")
    train("run", train__microbatch_size="most").refused("auto or a positive whole number")


def test_the_shipped_config_for_one_card_is_the_reference_experiment(pretend):
    pretend("NVIDIA GeForce RTX 4090", (8, 9), gib=23, multiprocessors=128)
    config = load_config("1gpu-24gb")
    assert not config.differences(load_config("8xa100m40-rmsnorm-4-pytorch-rmsnorm"))
    assert microbatch_size(config, 1, choose_device(config.train)) == 16


def test_without_a_gpu_its_dry_run_plans_for_one_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    out = gptlab("train", "1gpu-24gb", "datasets", "--dry-run").ok().out
    assert "hours on 1 × RTX 4090 (assumed)" in out
    assert "nproc_per_node" not in out


@pytest.mark.parametrize(("major", "has_kernel"), [(8, False), (9, True), (10, False)])
def test_only_hopper_gets_the_grouped_kernel(major, has_kernel, monkeypatch):
    """A B200's gives an expert without tokens a wrong gradient."""
    ends = SimpleNamespace(is_cuda=True, device=0, cpu=lambda: "on the host")
    counts = SimpleNamespace(cumsum=lambda *_, **__: ends)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major))
    assert (group_ends(counts, torch.bfloat16, 768) is ends) == has_kernel


@pytest.mark.parametrize(
    ("gpu", "tokens_per_second"), [("NVIDIA A100-SXM4-80GB", 1.49e6), ("NVIDIA H100", 3.38e6)]
)
def test_a_forecast_matches_the_speedruns_published_rates(gpu, tokens_per_second):
    config = resolved("8xa100m40-speedrun")
    plan, machine = Schedule.of(config), Machine(gpu, 8, rates=[])
    start_up, whole = (machine.forecast(config, n, 8, 1).seconds for n in (0, plan.steps))
    assert plan.tokens / (whole - start_up) == pytest.approx(tokens_per_second, 0.05)


@pytest.mark.parametrize("shape", [(64, 64, 64), (300, 2000, 500), (5000, 256, 256)])
def test_fp32_products_on_a_cpu_keep_all_their_bits(shape):
    open_device(TrainConfig(device="cpu")).tune_for(ModelConfig())
    rng = torch.Generator().manual_seed(0)
    a, b = (torch.randn(size, generator=rng) for size in (shape[:2], shape[1:]))
    exact = a.double() @ b.double()
    assert (a @ b - exact).norm() < 2e-6 * exact.norm()


class LongestSum(TorchDispatchMode):
    terms = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_product = function.overloadpacket.__name__.rstrip("_") in (
            "mm",
            "addmm",
            "bmm",
            "baddbmm",
        )
        if is_product and args[-1].dtype != torch.float64:  # which only the host has
            self.terms = max(self.terms, args[-1].size(-2))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("chunk", [0, 24, 4096])
def test_no_product_sums_more_terms_than_the_device_gets_right(chunk, monkeypatch):
    """As on an Apple GPU, with a limit that is below the vocabulary and a microbatch's tokens."""
    assert loss.LONGEST_SUM["mps"] < 32_767
    settings = {"train__loss_chunk": chunk, "train__probe_interval": 10, "train__batch_size": 16}
    settings |= {"train__microbatch_size": 16}
    train("plain", **settings).ok()
    monkeypatch.setitem(loss.LONGEST_SUM, "cpu", 200)
    with LongestSum() as longest:
        train("short", **settings).ok()
    assert longest.terms == 200
    assert_close_runs("short", "plain")
    train("long", model__context_length=256).refused("model.context_length", "wrong gradients")


@pytest.mark.parametrize(
    ("own_address", "first_host", "local_ranks", "interface"),
    [
        ("127.0.1.1", "first", "8", "ens5"),
        ("10.0.0.2", "first", "8", None),
        ("127.0.1.1", "first", "16", None),
        ("127.0.1.1", "127.0.0.1", "8", None),
    ],
)
def test_gloo_does_not_offer_other_machines_a_loopback_address(
    monkeypatch, own_address, first_host, local_ranks, interface
):
    Path("routes").write_text("Iface\tDestination\ndocker0\t000011AC\nens5\t00000000\n")
    monkeypatch.setattr(world, "ROUTES", Path("routes"))
    monkeypatch.setattr(socket, "gethostbyname", lambda name: own_address)
    launch = {"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": local_ranks, "MASTER_ADDR": first_host}
    monkeypatch.setattr(os, "environ", launch)
    assert world._interface_for_gloo() == interface
