"""Prepare text with the bytes tokenizer, and read its documents back."""

import io
import json

import numpy as np
import pyarrow.parquet
from safetensors.numpy import load_file

from support.processes import gptlab

TEXTS = ["One, two;\n\n“three”", 'Say "hi"\tto 世界 🙂', "a <|endoftext|> stays text"]


def prepare(*args, out="out", fraction=0):
    return gptlab(
        "prepare", "--tokenizer=bytes", f"--validation-fraction={fraction}", "--out", out, *args
    )


def tokens(side="train", out="out"):
    return load_file(f"{out}/{side}.safetensors")["tokens"]


def documents(side="train", out="out"):
    ids = tokens(side, out)
    parts = np.split(ids, np.flatnonzero(ids == 256) + 1)
    return [bytes(part[part < 256].tolist()).decode() for part in parts if len(part)]


def json_lines(texts, key="text"):
    return "".join(json.dumps({"id": 1, key: text}) + "\n" for text in texts).encode()


def parquet(texts, key="text"):
    pyarrow.parquet.write_table(pyarrow.table({key: texts}), file := io.BytesIO())
    return file.getvalue()
