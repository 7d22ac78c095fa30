"""The loss of any model on a validation file, shared among the ranks of a world."""

import math
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from gpt import console
from gpt.config import Slice
from gpt.config.loading import build_config, flatten
from gpt.data.checksums import full_checksum
from gpt.data.dataset import check_slice, default_test, open_tokens
from gpt.data.prepare import VALIDATION_FILE
from gpt.data.token_file import TokenFile
from gpt.data.tokenizer import load_tokenizer
from gpt.errors import UserError
from gpt.inference.held_out import HeldOutLoss, loss_sums
from gpt.inference.loading import LoadedModel
from gpt.records.checkpoint import newest_manifest
from gpt.records.report import Experiment
from gpt.records.run_folder import RunFolder
from gpt.training.devices.world import World, join_world


class Evaluation(BaseModel):
    test_loss: float
    standard_error: float | None
    perplexity: float
    bits_per_byte: float | None
    test_tokens: int
    start: int
    context_length: int
    precision: str


def _own_precision(loaded: LoadedModel) -> str:
    """What repeats a run's number. A GPU's `auto` stays `auto`: a CPU would crawl in bf16."""
    report = loaded.report()
    if loaded.manifest is None or (report and report.precision == "fp32"):
        return "fp32"
    return loaded.manifest.config.train.precision.replace("tf32", "fp32")  # as it was measured


def evaluate_model(
    loaded: LoadedModel,
    folder: Path,
    *,
    like: Path | None,
    start: int | None,
    tokens: int | None,
    device: str,
    precision: str | None,
) -> Evaluation:
    """Measure on the test slice and at the context length of `like`, or else the model's own."""
    run = newest_manifest(RunFolder(like)) if like else None
    if like and not run:
        raise UserError(f"--like {like} has no checkpoint. Name a run folder.")
    how = {"device": device, "precision": precision or _own_precision(loaded), "compile": False}
    with join_world(build_config(flatten({"train": how}, "evaluate")).train) as world:
        return _evaluate(loaded, folder, world, run, start, tokens)


def _evaluate(
    loaded: LoadedModel,
    folder: Path,
    world: World,
    like: Experiment | None,
    start: int | None,
    tokens: int | None,
) -> Evaluation:
    config = loaded.model.config
    path = folder if folder.is_file() else folder / VALIDATION_FILE
    file = open_tokens(path, loaded.tokenizer, config.vocab_size)
    length = like.config.model.context_length if like else config.context_length
    if like and not _was_tested_on(like, file):
        raise UserError(f"--like names a run that was not tested on {path}. Name its dataset.")
    if length > config.context_length:
        raise UserError(f"--like names a run with a context of {length:,}, above this model's.")
    part = _choose_slice(file, like or loaded.manifest, start, tokens)
    check_slice(file, part, length, "The slice")

    world.device.tune_for(config)
    model, share = loaded.model.to(world.device.target), (world.rank, world.size)
    with console.progress(1, silent=world.rank > 0) as show:

        def carry_on(done: float) -> bool:
            show(done, f"measuring: {done:.0%}")
            return True

        sums = loss_sums(model, file, part, length, world.device.dtype, share, carry_on)
    result = HeldOutLoss.from_sums(world.sum(sums), length)
    targets = Slice(start=part.start + 1, tokens=result.tokens)
    size = world.agree(lambda: _count_bytes(file, targets, loaded.tokenizer, world))
    return Evaluation(
        test_loss=result.loss,
        standard_error=result.standard_error,
        perplexity=math.inf if result.loss > 700 else math.exp(result.loss),
        bits_per_byte=size and result.loss * result.tokens / math.log(2) / size,
        test_tokens=result.tokens,
        start=part.start,
        context_length=length,
        precision=world.device.precision,
    )


def _was_tested_on(run: Experiment, file: TokenFile) -> bool:
    return run.has_tokens("validation", file.fingerprint(), full_checksum(file))


def _choose_slice(
    file: TokenFile, run: Experiment | None, start: int | None, tokens: int | None
) -> Slice:
    if start is not None:
        return Slice(start=start, tokens=tokens or max(1, len(file) - start - 1))
    is_its_data = run and _was_tested_on(run, file)
    test = (run.config.data.test if run and is_its_data else None) or default_test(file)
    return Slice(start=test.start, tokens=tokens or test.tokens)


def _count_bytes(file: TokenFile, part: Slice, tokenizer: str, world: World) -> int | None:
    """The bytes of text that the tokens stand for. An end of text counts as one."""
    try:
        symbols = load_tokenizer(tokenizer).symbols
    except UserError as error:
        world.say(f"No bits per byte: {error}")
        return None
    sizes, ids = np.array([len(s) or 1 for s in symbols]), file.tokens[part.start : part.stop]
    blocks = (ids[first : first + 2**20] for first in range(0, len(ids), 2**20))
    return sum(int(sizes.take(block, mode="clip").sum()) for block in blocks)
