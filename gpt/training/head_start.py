"""Compile while the dataset downloads, so that paid GPUs wait for only the slower of the two."""

from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path

from gpt.config import Config
from gpt.data.dataset import fetch, is_there
from gpt.model.build import build_model
from gpt.model.passes import fixed_ids
from gpt.training.compile_check import CompilerFault, check_gradients
from gpt.training.devices.world import World, in_background
from gpt.training.trainer import Trainer, explain_failures

# Nothing interrupts the compiler, so a download gets this long to fail on a wrong name first.
HEAD_START_SECONDS = 5


def fetch_while_compiling(config: Config, datasets: Path, world: World) -> None:
    names = [*config.data.weights, *config.data.test_sets]
    is_complete = all(is_there(datasets / name) for name in names)
    if not world.device.compiled or all(world.gather(is_complete)):
        return
    fetching = in_background(lambda: [fetch(name, datasets) for name in names])

    def has_arrived() -> bool:
        wait([fetching], HEAD_START_SECONDS)
        return fetching.done() and bool(fetching.result())

    if not all(world.gather(world.run_on_all_ranks(has_arrived))):
        world.say("Compiling while the data arrives")
        _fill_the_compilers_cache(config, world)
        world.device.release_memory()
    world.run_on_all_ranks(fetching.result)


def _fill_the_compilers_cache(config: Config, world: World) -> None:
    shape = config.model
    # The run itself will meet any fault again, and deal with it.
    with explain_failures(config, world), suppress(CompilerFault):
        trainer = Trainer(build_model(shape, config.train.seed), config, world)
        batch = fixed_ids(trainer.microbatch, shape.context_length + 1, shape.vocab_size)
        check_gradients(trainer, batch)
