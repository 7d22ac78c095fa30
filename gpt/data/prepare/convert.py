"""Convert the token files of nanoGPT, llm.c and build-nanogpt into a dataset."""

import filecmp
import glob
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt import console, files
from gpt.config.schema import VOCAB_SIZES
from gpt.data.dataset_folder import new_dataset
from gpt.data.plausibility import check_plausible
from gpt.data.prepare.readers.file import LFS_STUB, OPENERS
from gpt.data.token_file import locate_tokens
from gpt.errors import UserError, first_line

BLOCK_TOKENS = 2**20
LLM_C_MAGIC = 20240520
LLM_C_LLAMA_MAGIC = 20240801
LLM_C_HEADER_BYTES = 1024
UINT16 = np.dtype("<u2")


class Shard(NamedTuple):
    path: Path
    offset: int
    tokens: int
    dtype: np.dtype[Any] = UINT16


def convert(
    train: Sequence[str],
    validation: Sequence[str],
    out: Path,
    tokenizer: str | None,
    *,
    overwrite: bool = False,
    trust_tokenizer: bool = False,
) -> dict[str, Any]:
    """`train` and `validation` are globs. Returns the record that is written in `out`."""
    train_shards = [_describe(path) for path in _matches(train, "--train")]
    validation_shards = [_describe(path) for path in _matches(validation, "--validation")]
    _refuse_overlap(train_shards, validation_shards)
    if not any(shard.tokens for shard in train_shards):
        raise UserError("The files of --train hold no tokens. Name others.")
    shards = train_shards + validation_shards
    total = sum(shard.tokens for shard in shards)
    name = tokenizer or "gpt2"

    done = highest = 0
    with new_dataset(out, name, overwrite=overwrite) as dataset, console.progress(total) as show:
        for shard in shards:
            target = dataset.train if shard in train_shards else dataset.validation
            for block in _blocks(shard):
                highest = max(highest, _highest_id(block, shard, name))
                target.write(block.astype(UINT16, copy=False).data)
                done += len(block)
                show(done, f"{shard.path.name}  {done:,} tokens")
        if not tokenizer and highest < VOCAB_SIZES["bytes"]:
            raise UserError(
                f"No id is above {highest}, as if they stood for characters, which gptlab lacks. "
                "Tokenise the text with `gptlab prepare`, or name the ids' --tokenizer."
            )
        for shard in shards:
            if shard.tokens and not trust_tokenizer:
                ids = np.memmap(shard.path, shard.dtype, "r", shard.offset, shard.tokens)
                check_plausible(shard.path, ids, name)
        dataset.record["sources"] = [shard.path.name for shard in shards]
        dataset.record["trust_tokenizer"] = trust_tokenizer
    return dataset.record


def _matches(patterns: Sequence[str], option: str) -> list[Path]:
    """The files of each pattern in order of name, with shard 10 after shard 9."""

    def order(name: str) -> list[str]:
        return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]

    found: dict[Path, Path] = {}
    for pattern in patterns:
        expanded = str(Path(pattern).expanduser())
        names = [expanded] if Path(expanded).exists() else glob.glob(expanded, recursive=True)  # noqa: PTH207
        paths = [Path(name) for name in sorted(names, key=order) if Path(name).is_file()]
        if not paths:
            raise UserError(f"{option} {pattern} matches no file. Name one, or a quoted glob.")
        found |= {path.resolve(): path for path in paths}
    return list(found.values())


def _refuse_overlap(train: list[Shard], validation: list[Shard]) -> None:
    both = {shard.path.resolve() for shard in train} & {s.path.resolve() for s in validation}
    if both:
        raise UserError(
            f"--train and --validation both match {min(both).name}. Narrow one of them."
        )
    for held, trained in itertools.product(validation, train):
        is_same_size = held.tokens == trained.tokens > 0
        if is_same_size and filecmp.cmp(held.path, trained.path, shallow=False):
            raise UserError(f"{held.path} is a copy of {trained.path}. Leave one of them out.")


def _describe(path: Path) -> Shard:
    """Recognise a file's format, and find where its tokens are."""
    head = files.head(path, 4096)
    size = path.stat().st_size
    magic, version, count = np.frombuffer(head[:12].ljust(12, b"\0"), "<i4").tolist()
    if head.startswith(LFS_STUB):
        raise UserError(f"{path} is a Git LFS stub. Run `git lfs pull` in its repository.")
    if path.suffix.lower() in (*OPENERS, ".zip", ".npz", ".tar", ".pt", ".pkl"):
        raise UserError(f"{path} is packed or pickled. Unpack it, or save its tokens as .npy.")
    if head.startswith(b"\x93NUMPY"):
        shard = _describe_npy(path)
    elif head[8:10] == b'{"':  # safetensors
        shard = Shard(path, *locate_tokens(path))
    elif magic == LLM_C_LLAMA_MAGIC or (magic == LLM_C_MAGIC and version != 1):
        raise UserError(f"{path} is of llm.c's version {version}, not GPT-2's 1. Tokenise anew.")
    elif magic == LLM_C_MAGIC:
        shard = Shard(path, LLM_C_HEADER_BYTES, count)
    else:
        _check_bare(path, head)
        shard = Shard(path, 0, math.ceil(size / 2))
    wanted = shard.offset + shard.tokens * shard.dtype.itemsize
    if size != wanted:
        raise UserError(f"{path} has {size:,} bytes and should have {wanted:,}. Fetch it again.")
    return shard


def _describe_npy(path: Path) -> Shard:
    try:
        array = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Fetch it again.") from error
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise UserError(f"{path} holds {array.dtype} of shape {array.shape}. Save 1-D integers.")
    return Shard(path, array.offset, array.size, array.dtype)


def _check_bare(path: Path, head: bytes) -> None:
    """Without a header, any bytes would pass for ids."""
    with suppress(UnicodeError):
        if len(head) > 16 and "".join(head[:-4].decode().split()).isprintable():
            raise UserError(f"{path} is text, and not tokens. Give it to `gptlab prepare`.")
    ids = np.frombuffer(head[: len(head) // 2 * 2], UINT16)
    if len(ids) > 16 and ids.any() and not ids[1::2].any():
        raise UserError(f"{path} holds ids of more than 16 bits each. Save them as .npy instead.")


def _blocks(shard: Shard) -> Iterator[NDArray[Any]]:
    with shard.path.open("rb") as file:
        file.seek(shard.offset)
        for start in range(0, shard.tokens, BLOCK_TOKENS):
            yield np.fromfile(file, shard.dtype, min(BLOCK_TOKENS, shard.tokens - start))


def _highest_id(block: NDArray[Any], shard: Shard, tokenizer: str) -> int:
    """Also refuses any id that the tokenizer lacks."""
    lowest = int(block.min()) if block.dtype.kind == "i" else 0
    highest = int(block.max())
    if lowest < 0 or highest >= VOCAB_SIZES[tokenizer]:
        raise UserError(
            f"{shard.path} holds id {lowest if lowest < 0 else highest:,}, which the {tokenizer} "
            "tokenizer lacks. Check --tokenizer, or tokenise the text with `gptlab prepare`."
        )
    return highest
