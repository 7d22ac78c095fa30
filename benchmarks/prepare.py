"""Rate and memory of `gptlab prepare`, against bare tiktoken: python benchmarks/prepare.py TEXT"""

import itertools
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tiktoken
from measure import gptlab
from tiktoken_ext.openai_public import r50k_pat_str

from gpt.data.tokenizer import load_tokenizer

DOCUMENT_CHARACTERS = 4000  # about a web page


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


def main(text: str, folder: Path) -> None:
    starts = range(0, len(text), DOCUMENT_CHARACTERS)
    documents = [text[start : start + DOCUMENT_CHARACTERS] for start in starts]
    bare = max(bare_rate(documents) for _ in range(3))
    print(f"bare tiktoken: {bare:,.0f} tokens/s")
    for name, megabytes in itertools.product(["corpus.txt", "corpus.jsonl"], [100, 1000]):
        count = megabytes * 10**6 // DOCUMENT_CHARACTERS
        with (folder / name).open("w") as file:
            for part in itertools.islice(itertools.cycle(documents), count):
                file.write(part if name.endswith("txt") else json.dumps({"text": part}) + "\n")
        seconds, peak = gptlab("prepare", folder / name, "--out", folder / "out", "--overwrite")
        record = json.loads((folder / "out/gptlab-dataset.json").read_text())
        rate = (record["train_tokens"] + record["validation_tokens"]) / seconds
        print(f"{name}, {megabytes} MB: {rate:,.0f} tokens/s ({rate / bare:.0%}), {peak:.0f} MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]).read_text(), Path(temporary))
