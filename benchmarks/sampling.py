"""Greedy sampling from OpenAI's GPT-2, against transformers: python benchmarks/sampling.py"""

import statistics
import time

import torch
from transformers import AutoModelForCausalLM

from gpt.data.tokenizer import GPT2_REPO, load_tokenizer
from gpt.inference.loading import load_model
from gpt.inference.sampling import Sampling, generate
from gpt.training.devices.device import inference_device

TOKENS, ROUNDS = 100, 3


def main() -> None:
    ours, theirs = load_model(GPT2_REPO).model, AutoModelForCausalLM.from_pretrained(GPT2_REPO)
    inference_device("cpu", ours.config)  # as `gptlab sample` does. transformers gains by it too
    prompt = load_tokenizer("gpt2").encode("The history of normalisation").tolist()
    sides = {
        "gptlab": lambda: list(generate(ours, prompt, 50_256, Sampling(TOKENS, temperature=0))),
        "transformers": lambda: theirs.generate(
            torch.tensor([prompt]), max_new_tokens=TOKENS, do_sample=False
        )[0, len(prompt) :],
    }
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(ROUNDS):
        for name, run in sides.items():
            started = time.perf_counter()
            rates[name].append(len(run()) / (time.perf_counter() - started))
    for name, values in rates.items():
        print(f"{name}: {statistics.median(values):.1f} tokens/s")


if __name__ == "__main__":
    main()
