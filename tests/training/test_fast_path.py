"""The fast path computes the same function. Each check runs on the CPU, and on a GPU if any."""

import warnings
from pathlib import Path

import pytest
import torch
from support.batches import take_step
from support.processes import Forked, run_ranks
from support.reference import as_transformers, random_ids, random_model
from support.runs import assert_close_runs, assert_same_run, metrics, report, train, train_args
from torch._dynamo.utils import counters
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpt.config import load_config
from gpt.data.batches import Batch
from gpt.inference.loading import load_model
from gpt.model.build import build_model, empty_model
from gpt.optim import adamw
from gpt.training.devices.device import Device
from gpt.training.devices.world import World, join_world
from gpt.training.spec import RunSpec
from gpt.training.trainer import Trainer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_the_compiled_step_is_one_graph_close_to_fp32_and_resumes_to_the_same_bytes(device):
    # 19 validation sequences: evaluation has a shape of its own, which must not compile anew.
    shared = {"train__microbatch_size": 4, "data__validation__tokens": 19 * 16}
    half = "bf16" if device == "cpu" else "auto"
    fast = shared | {"train__device": device, "train__compile": True, "train__precision": half}
    torch._dynamo.reset()
    counters.clear()
    train("fast", **fast).ok()
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["graph_break"]
    assert report("fast")["compiled"]
    train("exact", **shared).ok()
    assert_close_runs("fast", "exact", 0.02)

    train("resumed", "--stop-after", 7, **fast).ok()
    train("resumed", **fast).ok()
    assert_same_run("resumed", "fast")
    assert load_model("fast").model(random_ids(1, 4)).shape == (1, 4, 257)


def split_into_small_buckets():
    """As at full size, where torch.compile then cuts the graph at each bucket."""
    torch.distributed._DEFAULT_FIRST_BUCKET_BYTES = 2**15
    build = torch.nn.parallel.DistributedDataParallel.__init__
    torch.nn.parallel.DistributedDataParallel.__init__ = lambda *args, **options: build(
        *args, **options, bucket_cap_mb=0.05
    )


@pytest.mark.slow
def test_compiled_ranks_match_an_eager_process():
    settings = {"train__microbatch_size": 2, "model__n_layers": 1, "train__loss_chunk": 0}
    settings |= {"train__optimizer": "muon", "model__positions": "rotary", "model__qk_norm": True}
    settings |= {"model__feed_forward": "swiglu", "model__logit_cap": 9}
    command = train_args("ranks", train__compile=True, **settings)
    run_ranks(2, *command, before=split_into_small_buckets)
    train("alone", **settings).ok()
    assert_close_runs("ranks", "alone")


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.devices = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        self.devices |= {(tensor.device.type, function) for tensor in tensors if tensor.ndim}
        return result


@pytest.mark.parametrize(
    "switches", [[], ["train.optimizer=muon", "model.positions=rotary", "model.logit_cap=9"]]
)
@pytest.mark.parametrize(("precision", "chunk"), [("fp32", 0), ("fp16", 24), ("bf16", 0)])
def test_a_step_reads_nothing_back_and_stays_on_its_device(precision, chunk, switches, monkeypatch):
    """The meta device has no values, so any read by the host raises."""
    monkeypatch.setattr(Device, "autocast", lambda self: torch.autocast("cpu", enabled=False))
    # Only the choice of kernel is bypassed: torch has no fused AdamW for this device.
    monkeypatch.setattr(adamw, "adamw", lambda *args, **guards: seen.append(guards))
    config, seen = load_config("tiny", ["train.microbatch_size=4", *switches]), []
    world = World(Device(torch.device("meta"), "meta", precision, False, chunk))
    trainer, batch = Trainer(empty_model(config.model), RunSpec(config), world), random_ids(8, 17)
    batch = batch.to("meta")
    with Recorder() as recorder:
        assert take_step(trainer, 1, batch)["loss"].is_meta
    assert not [function for device, function in recorder.devices if device != "meta"]
    assert seen[0]["found_inf"].is_meta


def log_all_reduces():
    build = Trainer.__init__

    def counted(self, *args):
        build(self, *args)

        def hook(_, bucket):
            with Path(f"reduced-{self.world.rank}").open("a") as log:
                print(bucket.buffer().numel(), file=log)
            return allreduce_hook(None, bucket)

        self.objective.register_comm_hook(None, hook)

    Trainer.__init__ = counted


def test_accumulation_reduces_each_gradient_once_per_step():
    run_ranks(2, *train_args("run", train__microbatch_size=1), before=log_all_reduces)
    reduced = sum(map(int, Path("reduced-0").read_text().split()))
    assert reduced == (20 + 1) * report("run")["parameters"]  # the steps, and the warm-up


@pytest.mark.cuda
def test_logits_on_a_gpu_match_transformers():
    torch.backends.cuda.matmul.allow_tf32 = False
    model, ids = random_model(), random_ids(3, 16).cuda()
    theirs = as_transformers(model).cuda()(ids).logits
    torch.testing.assert_close(model.cuda()(ids), theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "auto"])
def test_an_eager_gpu_run_is_close_to_the_cpus_and_repeats_its_bytes(precision):
    settings = {"train__device": "cuda", "train__precision": precision, "train__compile": False}
    train("cpu").ok()
    train("gpu", **settings).ok()
    assert metrics("gpu", "loss") == pytest.approx(metrics("cpu", "loss"), abs=0.02)

    settings |= {"model__drop_rate": 0.1, "model__context_length": 256, "train__tokens": 40_960}
    train("unbroken", **settings).ok()
    train("resumed", "--stop-after", 7, **settings).ok()
    Forked(*train_args("resumed", **settings)).wait().ok()
    assert_same_run("resumed", "unbroken")


@pytest.mark.cuda
def test_at_full_width_the_default_gpu_step_has_the_plain_gradients():
    """The compiler picks other kernels for large tensors than for those of the other tests."""

    def gradients(*overrides):
        settings = ["model.n_layers=2", "train.batch_size=12", *overrides]
        config = load_config("8xa100m40-base", settings)
        with join_world(config.train) as world:
            trainer = Trainer(build_model(config.model, 0), RunSpec(config), world)
            batch = Batch.from_sequences(random_ids(12, 1025, below=50_257).cuda())
            trainer._forward_backward(1, batch)
        scale = trainer.optimizer.scaler.current()
        return {name: tensor.grad / scale for name, tensor in trainer.model.named_parameters()}

    fast, plain = gradients(), gradients("train.compile=false", "train.precision=fp32")
    for name, exact in plain.items():
        assert (fast[name] - exact).norm() < 0.05 * exact.norm(), name


@pytest.mark.cuda
def test_a_gpu_step_never_waits_for_the_device():
    config = load_config("tiny", ["train.device=cuda", "train.compile=false"])
    with join_world(config.train) as world, warnings.catch_warnings():
        trainer = Trainer(random_model(), RunSpec(config), world)
        take_step(trainer, 1, random_ids(8, 17))
        warnings.filterwarnings("error", ".*called a synchronizing")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = take_step(trainer, 2, random_ids(8, 17))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(value.isfinite() for value in result.values())


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_match_the_cpu():
    run_ranks(2, *train_args("gpus", train__device="cuda"))
    train("cpu").ok()
    assert_close_runs("gpus", "cpu", 0.02)
