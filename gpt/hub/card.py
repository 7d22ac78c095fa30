"""The model card. It is meant for the public, so it names no local path or account."""

from pathlib import Path
from typing import Any

import yaml

from gpt.config import Config, ModelConfig
from gpt.config.choice import NETWORK_KINDS
from gpt.data.builtin import BUILTIN_DATASETS
from gpt.hub.privacy import without_private
from gpt.hub_client import HUB_ID
from gpt.inference.loading import LoadedModel
from gpt.inference.measurements import MeasurementCache
from gpt.model.size import count_parameters
from gpt.parts.extract import PARTS_FILE
from gpt.records import markdown
from gpt.records.charts import draw_metric
from gpt.records.checkpoint import METRICS_FILE
from gpt.records.experiment import Experiment
from gpt.records.metrics import read_metrics
from gpt.records.report import RunReport
from gpt.records.scores import score_table

CARD_FILES = README, RECIPE, CHART = "README.md", "recipe.yaml", "loss.png"

USAGE = """\
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained({arguments})
model = AutoModelForCausalLM.from_pretrained({arguments})
ids = model.generate(**tokenizer("The", return_tensors="pt"), max_new_tokens={tokens})
print(tokenizer.decode(ids[0]))
"""


def write_card(
    folder: Path, loaded: LoadedModel, name: str, exported: ModelConfig, *, remote_code: bool
) -> None:
    config, report = loaded.model.config, loaded.report()
    metadata: dict[str, Any] = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["gptlab"],
    }
    if loaded.manifest:
        public, report = without_private(loaded.manifest), report and without_private(report)
        recipe = public.config.model_dump(exclude={"wandb", "imports"})
        recipe |= {"imports": [PARTS_FILE]} if (folder / PARTS_FILE).exists() else {}
        metadata |= _provenance(name, public.config, report)
        training = _training(folder, loaded, public, recipe, report)
    else:
        settings = yaml.safe_dump({"model": config.model_dump()}, sort_keys=False)
        training = [
            "Converted from weights with no training record.",
            markdown.code(settings, "yaml"),
        ]

    scores = score_table(MeasurementCache(loaded).known_scores())
    arguments = repr(name) + ", trust_remote_code=True" * remote_code
    usage = USAGE.format(arguments=arguments, tokens=min(40, config.context_length // 2))
    card = markdown.page(
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {markdown.text(name)}",
        f"A language model of {count_parameters(config):,} parameters with `{config.norm_type}`, a "
        f"context of {config.context_length:,} tokens and the `{loaded.tokenizer}` tokenizer, "
        "exported by gptlab. It continues text, and has had no instruction or safety tuning.",
        f"To fit a stock class, its factors or shared heads are written out in full, which "
        f"gives the same function in {count_parameters(exported):,} parameters."
        if count_parameters(exported) != count_parameters(config)
        else "",
        markdown.code(usage, "python"),
        f"## Benchmarks\n\nBy lm-evaluation-harness.\n\n{scores}" if scores else "",
        "## Training",
        *training,
    )
    (folder / README).write_text(card, "utf-8")


def _provenance(name: str, config: Config, report: RunReport | None) -> dict[str, Any]:
    dataset, base = next(iter(config.data.weights)), config.train.parent
    metadata: dict[str, Any] = {}
    if datasets := [
        n for n, weight in config.data.weights.items() if weight and HUB_ID.fullmatch(n)
    ]:
        metadata["datasets"] = datasets
    if base and HUB_ID.fullmatch(base):
        metadata["base_model"] = base
    if report and report.test_loss is not None:
        result = {
            "task": {"type": "text-generation"},
            "dataset": {"name": dataset, "type": dataset},
            "metrics": [{"type": "loss", "name": "Test loss", "value": report.test_loss}],
        }
        metadata["model-index"] = [{"name": name, "results": [result]}]
    return metadata


def _training(
    folder: Path,
    loaded: LoadedModel,
    run: Experiment,
    recipe: dict[str, Any],
    report: RunReport | None,
) -> list[str]:
    history = read_metrics(loaded.folder / METRICS_FILE)
    if history:
        draw_metric(folder / CHART, "loss", history, run)
    text = yaml.safe_dump(recipe, sort_keys=False)
    (folder / RECIPE).write_text(text, "utf-8")

    origin = " (Python's documentation and standard library)"
    data = ", ".join(
        name + origin if name in BUILTIN_DATASETS else name for name in run.config.data.weights
    )
    facts = report.summary() if report else {"Steps": f"{len(history):,}"}
    facts |= {"Parent": run.origin} if run.origin else {}
    facts.pop("Note", None)  # it can quote a compiler's error, with paths in it
    facts.setdefault("Test loss", "not measured for this checkpoint")
    launcher = f"torchrun --nproc_per_node={report.ranks} " if report and report.ranks > 1 else ""
    early = "" if report and report.status == "completed" else f" --stop-after {len(history)}"
    code = loaded.manifest.code if loaded.manifest else None
    absent = [kind for kind in (code.own_kinds if code else []) if kind not in NETWORK_KINDS]
    if absent:
        facts["Not included"] = f"the author's own {' and '.join(absent)}, which the recipe needs"
    if report and "CPU" in report.device and run.config.train.precision == "auto":
        early += f" --set train.precision={report.precision}"  # which differs from CPU to CPU
    early += " --trust-code" if "imports" in recipe else ""
    return [
        markdown.table(["Result", "Value"], [("Data", data), *facts.items()]),
        f"![Loss]({CHART})" if history else "",
        f"To reproduce it, run this in a checkout of gptlab, with [{RECIPE}]({RECIPE}):",
        markdown.code(f"uv run {launcher}ddp_train.py {RECIPE} datasets{early}", "sh"),
        markdown.code(text, "yaml"),
    ]
