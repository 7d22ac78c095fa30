"""The model card. It is meant for the public, so it names no local path or account."""

from pathlib import Path
from typing import Any

import yaml

from gpt.config import Config
from gpt.data.builtin import BUILTIN_DATASETS
from gpt.hub import reproduction
from gpt.hub.architectures import Architecture
from gpt.hub.privacy import Redactor
from gpt.hub.reproduction import RECIPE
from gpt.hub.unfinished import why_unfinished
from gpt.hub_client import HUB_ID
from gpt.inference.loading import LoadedModel
from gpt.inference.measurements import MeasurementCache
from gpt.model.size import count_parameters
from gpt.records import markdown
from gpt.records.charts import draw_metric
from gpt.records.checkpoint import METRICS_FILE, Manifest
from gpt.records.metrics import read_metrics
from gpt.records.report import RunReport
from gpt.records.scores import score_table

README, CHART = "README.md", "loss.png"
CARD_FILES = README, RECIPE, CHART

USAGE = """\
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained({arguments})
model = AutoModelForCausalLM.from_pretrained({arguments})
ids = model.generate(**tokenizer("The", return_tensors="pt"), max_new_tokens={tokens})
print(tokenizer.decode(ids[0]))
"""


def write_card(
    folder: Path, loaded: LoadedModel, name: str, exported: Architecture, redactor: Redactor
) -> None:
    config = loaded.model.config
    metadata: dict[str, Any] = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["gptlab"],
    }
    if loaded.run:
        public = redactor.record(loaded.run)
        report = loaded.report()
        if report:
            report = redactor.record(report)
        metadata |= _provenance(name, public.config, report)
        training = [_results(loaded, public, report), *_recipe(folder, loaded, public)]
    else:
        settings = yaml.safe_dump({"model": exported.config.model_dump()}, sort_keys=False)
        training = [
            "Converted from weights with no record of how they were trained.",
            markdown.code(settings, "yaml"),
        ]

    unfinished = why_unfinished(loaded)
    added = len(loaded.added_tokens.get("tokens", []))
    tokenizer = f"the `{loaded.tokenizer}` tokenizer"
    if added:
        tokenizer += f" with {added:,} added to its tokens"
    scores = score_table(MeasurementCache(loaded).known_scores())
    size = count_parameters(config)
    exported_size = count_parameters(exported.config)
    expansion = (
        "To fit a built-in class of transformers, its low-rank factors or shared heads are written "
        f"out in full, which gives the same function in {exported_size:,} parameters."
    )
    arguments = f"{name!r}, trust_remote_code=True" if exported.code else repr(name)
    usage = USAGE.format(arguments=arguments, tokens=min(40, config.context_length // 2))
    card = markdown.page(
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {markdown.text(name)}",
        f"**The run is unfinished:** {unfinished}." if unfinished else "",
        f"A language model of {size:,} parameters with `{config.norm_type}`, a "
        f"context of {config.context_length:,} tokens and {tokenizer}, exported by gptlab. "
        + _history(loaded.run),
        expansion if exported_size != size else "",
        markdown.code(usage, "python"),
        f"## Benchmarks\n\nBy lm-evaluation-harness.\n\n{scores}" if scores else "",
        "## Training",
        *training,
    )
    (folder / README).write_text(card, "utf-8")


def _history(run: Manifest | None) -> str:
    if run is None:
        return "gptlab does not know what it was trained or tuned on."
    if run.config.train.init_from:
        return "It started from another model's weights, whose training this card does not cover."
    return (
        "It was trained from scratch to continue the text of the data below, and has had no "
        "instruction or safety tuning beyond what that data holds."
    )


def _provenance(name: str, config: Config, report: RunReport | None) -> dict[str, Any]:
    """The card's metadata about its data, its parent and its test loss."""
    metadata: dict[str, Any] = {}
    datasets = [n for n, weight in config.data.weights.items() if weight and HUB_ID.fullmatch(n)]
    if datasets:
        metadata["datasets"] = datasets
    base = config.train.init_from
    if base and HUB_ID.fullmatch(base):
        metadata["base_model"] = base
    if report and report.test_loss is not None:
        dataset = next(iter(config.data.weights))
        result = {
            "task": {"type": "text-generation"},
            "dataset": {"name": dataset, "type": dataset},
            "metrics": [{"type": "loss", "name": "Test loss", "value": report.test_loss}],
        }
        metadata["model-index"] = [{"name": name, "results": [result]}]
    return metadata


def _results(loaded: LoadedModel, run: Manifest, report: RunReport | None) -> str:
    origin = " (Python's documentation and standard library)"
    trained_on = [name for name, weight in run.config.data.weights.items() if weight]
    data = ", ".join(name + origin if name in BUILTIN_DATASETS else name for name in trained_on)
    facts = report.summary() if report else {"Steps": f"{run.step:,} of {loaded.planned_steps:,}"}
    if run.origin:
        facts["Parent"] = run.origin
    if run.code_history:
        facts["Code changed"] = run.code_history
    facts.pop("Note", None)  # it can quote a compiler's error, with paths in it
    facts.setdefault(
        "Test loss", "not measured for this checkpoint" if loaded.manifest else "unknown"
    )
    if "Tokens in all" in facts and run.start and not run.start.are_all_known:
        facts["Tokens in all"] = f"at least {facts['Tokens in all']}"
    run_report = loaded.run_report()
    if run_report:
        facts["Versions"] = ", ".join(map(" ".join, run_report.versions.items()))
    return markdown.table(["Result", "Value"], [("Data", data), *facts.items()])


def _recipe(folder: Path, loaded: LoadedModel, run: Manifest) -> list[str]:
    """Write the loss chart and the recipe. Returns what the card says of them."""
    if not loaded.manifest:
        return ["Converted from an earlier export. The card of that export has the run's recipe."]
    history = read_metrics(loaded.folder / METRICS_FILE)
    if history:
        draw_metric(folder / CHART, "loss", history, run)
    run = run.model_copy(update={"config": reproduction.standalone_config(loaded, run, history)})
    text = yaml.safe_dump(reproduction.recipe_of(run.config, folder), sort_keys=False)
    (folder / RECIPE).write_text(text, "utf-8")

    link = f"[{RECIPE}]({RECIPE})"
    missing = reproduction.missing_from_recipe(loaded, run, folder)
    if missing:
        introduction = [
            f"{link} alone does not reproduce these weights. Not included:",
            "\n".join(f"- {item}" for item in missing),
            "If you have all that, put it in its place and run this in a checkout of gptlab:",
        ]
    else:
        introduction = [f"To reproduce it, run this in a checkout of gptlab, with {link}:"]
    return [
        f"![Loss]({CHART})" if history else "",
        *introduction,
        markdown.code(reproduction.command_of(loaded, run, folder), "sh"),
        "Other hardware or versions round differently, and so give other weights.",
        markdown.code(text, "yaml"),
    ]
