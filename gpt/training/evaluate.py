"""`gptlab eval`: measure a model's loss on a dataset or on text, on one rank or several."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from gpt import console
from gpt.config import Slice
from gpt.config.loading import build_config, flatten
from gpt.data.checksums import full_checksum
from gpt.data.dataset import check_ids, check_slice, default_test, open_tokens
from gpt.data.dataset_folder import TRAIN_FILE, VALIDATION_FILE
from gpt.data.prepare.documents import ReadOptions
from gpt.data.prepare.run import tokenised
from gpt.data.prepare.sources import find_sources
from gpt.data.token_file import TokenFile
from gpt.errors import UserError
from gpt.inference.added_tokens import count_added_ids
from gpt.inference.held_out import HeldOutLoss, loss_sums
from gpt.inference.loading import LoadedModel
from gpt.inference.measurements import MeasurementCache, Measurements, test_key
from gpt.records.checkpoint import newest_manifest
from gpt.records.run_folder import RunFolder
from gpt.records.run_record import RunRecord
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
    step: int | None
    """The step that the weights are from, or None for a model without a record of its run."""
    planned_steps: int | None


def own_precision(loaded: LoadedModel) -> str:
    """The precision in which the model's run measured its test loss, or fp32 if it has no run."""
    report = loaded.report()
    if loaded.manifest is None or (report and "fp32" in (report.precision, report.test_precision)):
        return "fp32"
    # `auto` stays `auto`, so that a model from a GPU is measured in fp32 on a CPU.
    return loaded.manifest.config.train.precision.replace("tf32", "fp32")


def evaluate_model(
    loaded: LoadedModel,
    sources: Sequence[str],
    reading: ReadOptions,
    *,
    like: Path | RunRecord | None = None,
    start: int | None = None,
    tokens: int | None = None,
    device: str = "auto",
    precision: str | None = None,
    cache: MeasurementCache | None = None,
) -> Evaluation:
    """Measure all of a text, or a dataset's test slice: that of `like`, or else the model's own."""
    run = newest_manifest(RunFolder(like)) if isinstance(like, Path) else like
    if like and not run:
        raise UserError(f"--like {like} has no checkpoint. Name a run folder.")
    length = (run.config.model if run else loaded.model.config).context_length
    if length > loaded.model.config.context_length:
        raise UserError(
            f"The run to compare with has a context of {length:,}, which is above this model's."
        )
    precision = precision or own_precision(loaded)
    settings = {"train": {"device": device, "precision": precision, "compile": False}}
    path = _token_file(sources)
    with ExitStack() as stack:
        if path:
            if reading != ReadOptions():
                raise UserError(f"{path} holds tokens. Drop the options for text, or use --start.")
            file = open_tokens(path, loaded.tokenizer, loaded.model.config.vocab_size)
            added = count_added_ids(loaded.tokenizer, loaded.added_tokens)
            check_ids(file, loaded.tokenizer, added)
            if run and not _was_tested_on(run, file):
                raise UserError(
                    f"--like names a run that was not tested on {path}. Name its dataset."
                )
            part = _choose_slice(file, run or loaded.run, start, tokens)
            check_slice(file, part, length, "The slice")
            part = Slice(start=part.start, tokens=file.count_sequences(length, part) * length)
        elif start is not None or tokens:
            raise UserError("--start and --tokens are for a dataset. Text is scored whole.")
        else:
            text = tokenised(find_sources(sources, reading)[0], loaded.text_tokenizer())
            file = stack.enter_context(text)
            part = Slice(tokens=len(file) - 2)  # without the end-of-text token at either end
        world = stack.enter_context(join_world(build_config(flatten(settings, "eval")).train))
        result = _evaluate(loaded, file, part, length, world)
        if path and run and world.rank == 0:  # `gptlab report` then need not measure it again
            key = test_key(run, part.start, part.tokens, precision)
            (cache or MeasurementCache(loaded)).add(Measurements(losses={key: result.test_loss}))
        return result


def _token_file(sources: Sequence[str]) -> Path | None:
    """The token file that the sources name, or None if they are text."""
    for path in map(Path, sources):
        is_dataset = any((path / name).exists() for name in (TRAIN_FILE, VALIDATION_FILE))
        if is_dataset or path.suffix == ".safetensors":
            if len(sources) > 1:
                raise UserError(f"{path} is a dataset, and is measured by itself. Name it alone.")
            return path / VALIDATION_FILE if is_dataset else path
    return None


def _evaluate(
    loaded: LoadedModel, file: TokenFile, part: Slice, length: int, world: World
) -> Evaluation:
    """Measure in windows of `length` tokens, and then in one shorter window for what is left."""
    world.device.tune_for(loaded.model.config)
    model = loaded.model.to(world.device.target)
    shard = (world.rank, world.size)
    with console.progress(1, silent=world.rank > 0) as show:

        def carry_on(done: float) -> bool:
            show(done, f"measuring: {done:.0%}")
            return True

        sums = world.sum(loss_sums(model, file, part, length, world.device.dtype, shard, carry_on))
    full_windows = HeldOutLoss.from_sums(sums, length) if sums[0] else HeldOutLoss(0, None, 0)
    loss = full_windows.loss
    left = part.tokens % length
    if left:
        last = Slice(start=part.stop - left, tokens=left)
        last_loss = float(loss_sums(model, file, last, left, world.device.dtype)[1])
        loss = (full_windows.loss * full_windows.tokens + last_loss * left) / part.tokens
    targets = Slice(start=part.start + 1, tokens=part.tokens)
    byte_count = world.run_on_all_ranks(lambda: _count_bytes(file, targets, loaded, world))
    return Evaluation(
        test_loss=loss,
        standard_error=full_windows.standard_error,
        perplexity=math.inf if loss > 700 else math.exp(loss),
        bits_per_byte=loss * part.tokens / math.log(2) / byte_count if byte_count else None,
        test_tokens=part.tokens,
        start=part.start,
        context_length=length,
        precision=world.device.precision,
        step=loaded.run.step if loaded.run else None,
        planned_steps=loaded.planned_steps,
    )


def _was_tested_on(run: RunRecord, file: TokenFile) -> bool:
    return run.has_tokens("validation", file.fingerprint(), full_checksum(file))


def _choose_slice(
    file: TokenFile, run: RunRecord | None, start: int | None, tokens: int | None
) -> Slice:
    if start is not None:
        return Slice(start=start, tokens=tokens or max(1, len(file) - start - 1))
    if run and run.config.data.test and _was_tested_on(run, file):
        test = run.config.data.test
    else:
        test = default_test(file)
    return Slice(start=test.start, tokens=tokens or test.tokens)


def _count_bytes(file: TokenFile, part: Slice, loaded: LoadedModel, world: World) -> int | None:
    """The bytes of text that the tokens stand for. An end of text counts as one."""
    try:
        symbols = loaded.text_tokenizer().symbols
    except UserError as error:
        world.say(f"No bits per byte: {error}")
        return None
    sizes = np.array([len(symbol) or 1 for symbol in symbols])
    ids = file.tokens[part.start : part.stop]
    blocks = (ids[first : first + 2**20] for first in range(0, len(ids), 2**20))
    return sum(int(sizes.take(block, mode="clip").sum()) for block in blocks)
