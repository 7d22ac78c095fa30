"""`gptlab prepare`'s rate and memory at 1 GB: prepare.py TEXT TOKENIZER [FORMAT...]"""

import io
import json
import os
import shutil
import sys
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, cycle, islice
from pathlib import Path

import pyarrow.ipc
import pyarrow.parquet
import tiktoken
from measure import gptlab
from tiktoken_ext.openai_public import r50k_pat_str

from gpt import files
from gpt.data.prepare.readers.file import zstd
from gpt.data.tokenizer import END_OF_TEXT, load_tokenizer

DOCUMENT_CHARACTERS = 4000  # about a web page
DOCUMENTS = 10**9 // DOCUMENT_CHARACTERS
KINDS = ["txt", "stories", "jsonl", "json", "tsv", "parquet", "arrow", "zip", "tar.gz", "jsonl.zst"]


def bare_rate(documents: list[str]) -> float:
    """tiktoken at its best: text in memory, a thread per core, no Python ints, nothing written."""
    ranks = {symbol: i for i, symbol in enumerate(load_tokenizer("gpt2").symbols[:-1])}
    engine = tiktoken.Encoding("", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})

    def count(first: int) -> int:
        return sum(len(engine.encode_to_numpy(text)) for text in documents[first : first + 64])

    started = time.perf_counter()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        tokens = sum(pool.map(count, range(0, len(documents), 64)))
    return tokens / (time.perf_counter() - started)


def write_corpus(path: Path, documents: Iterator[str]) -> None:
    """In the format that the name says."""
    records = (json.dumps({"text": text}) for text in documents)
    match path.name.partition(".")[2]:
        case "txt":
            write_lines(path, documents)
        case "stories":
            write_lines(path, (f"{text}\n{END_OF_TEXT}\n" for text in documents))
        case "jsonl":
            write_lines(path, (f"{record}\n" for record in records))
        case "json":
            write_lines(path, chain("[", [next(records)], (f",{r}" for r in records), "]"))
        case "tsv":
            rows = (f"1\t{text.translate({9: 32, 10: 32})}\n" for text in documents)
            write_lines(path, chain(["id\ttext\n"], rows))
        case "jsonl.zst":
            window: dict[int, int] = {zstd.CompressionParameter.window_log: 31}
            with zstd.open(path, "wt", options=window) as packed:
                packed.writelines(f"{record}\n" for record in records)
        case "zip":
            with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zipped:
                for number, batch in enumerate(batches(records)):
                    zipped.writestr(f"{number}.jsonl", "\n".join(batch))
        case "tar.gz":
            with tarfile.open(path, "w:gz", compresslevel=1) as tar:
                for number, batch in enumerate(batches(records)):
                    content, info = "\n".join(batch).encode(), tarfile.TarInfo(f"{number}.jsonl")
                    info.size = len(content)
                    tar.addfile(info, io.BytesIO(content))
        case kind:
            schema = pyarrow.schema({"text": "binary" if kind == "parquet" else "string"})
            writer = pyarrow.parquet.ParquetWriter if kind == "parquet" else pyarrow.ipc.new_stream
            with writer(path, schema) as table:
                for batch in batches(documents):
                    table.write(pyarrow.table({"text": batch}, schema))


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with path.open("w") as file:
        file.writelines(lines)


def batches(texts: Iterator[str]) -> Iterator[list[str]]:
    return iter(lambda: list(islice(texts, 1000)), [])


def time_convert(tokens: Path, tokenizer: str, folder: Path) -> None:
    started = time.perf_counter()
    files.sync(Path(shutil.copyfile(tokens, folder / "copy")))
    copying = time.perf_counter() - started
    seconds, peak = gptlab(
        "convert", f"--train={tokens}", f"--out={folder}/new", f"--tokenizer={tokenizer}"
    )
    size = tokens.stat().st_size / 1e6
    print(f"convert, {size:,.0f} MB: {seconds:.1f} s (a copy: {copying:.1f} s), {peak:.0f} MiB")


def main(text: str, folder: Path, tokenizer: str, kinds: list[str]) -> None:
    starts = range(0, len(text), DOCUMENT_CHARACTERS)
    documents = [text[start : start + DOCUMENT_CHARACTERS] for start in starts]
    if tokenizer == "gpt2":
        print(f"bare tiktoken: {max(bare_rate(documents) for _ in range(3)):,.0f} tokens/s")
    for kind in kinds:
        write_corpus(path := folder / f"corpus.{kind}", islice(cycle(documents), DOCUMENTS))
        options = [f"--separator={END_OF_TEXT}"] if kind == "stories" else []
        options += [f"--tokenizer={tokenizer}", "--overwrite"]
        seconds, peak = gptlab("prepare", path, "--out", folder / "out", *options)
        path.unlink()
        record = json.loads((folder / "out/gptlab-dataset.json").read_text())
        rate = (record["train_tokens"] + record["validation_tokens"]) / seconds
        print(f"{kind}: {rate:,.0f} tokens/s, {peak:.0f} MiB", flush=True)
    time_convert(folder / "out/train.safetensors", tokenizer, folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]).read_text(), Path(temporary), sys.argv[2], sys.argv[3:] or KINDS)
