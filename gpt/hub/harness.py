"""Score a model with lm-evaluation-harness, by way of a temporary export."""

import hashlib
import importlib.util
import logging
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from gpt.errors import UserError, first_line, suggest
from gpt.hub.export import export
from gpt.hub.verify import model_class, quietly
from gpt.inference.loading import LoadedModel
from gpt.records.scores import Score
from gpt.training.devices.device import inference_device

BATCH_SIZE = 8


def score(
    loaded: LoadedModel, tasks: list[str], *, shots: int | None, limit: int | None, device: str
) -> list[Score]:
    """Each task is a name of the harness's, or the YAML file of one of your own."""
    if not importlib.util.find_spec("lm_eval"):
        raise UserError(
            "--tasks needs lm-evaluation-harness. In a clone, run `uv sync --extra tasks`; "
            "otherwise `pip install 'lm-eval[hf]'`."
        )
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from transformers import AutoTokenizer

    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    manager = _manager(tasks)
    target = inference_device(device, loaded.model.config)
    length = loaded.model.config.context_length
    with tempfile.TemporaryDirectory() as temporary, quietly(), redirect_stdout(sys.stderr):
        folder = Path(temporary, "model")
        export(loaded, folder, "model", keep_paths=True)  # it stays on this machine
        with model_class(folder) as kind:
            model = HFLM(
                kind.from_pretrained(folder).to(target),
                backend="causal",
                tokenizer=AutoTokenizer.from_pretrained(folder, trust_remote_code=False),
                max_length=length,
                batch_size=BATCH_SIZE,
            )
            try:
                options = {"num_fewshot": shots, "limit": limit}
                results = simple_evaluate(model, tasks=tasks, task_manager=manager, **options)
            except AssertionError as error:
                raise UserError(
                    f"A task does not fit this model, whose context of {length:,} tokens may be "
                    f"too short for its answers ({first_line(error)}). Choose another task."
                ) from error
            except Exception as error:  # from the harness, `datasets`, or the task's own code
                raise UserError(
                    f"The harness failed ({first_line(error)}). Check the task's file and, for one "
                    "whose data is on the Hub, the network and `hf auth login`."
                ) from error
    if len(results["results"]) < len(tasks):
        raise UserError("Two of the tasks have one name. Give each file a `task` of its own.")
    return list(_scores(results, is_limited=bool(limit)))


def _manager(tasks: list[str]) -> Any:
    from lm_eval.tasks import TaskManager

    names = [task for task in tasks if not Path(task).is_file()]
    manager = TaskManager(include_defaults=bool(names))  # which take seconds to list
    for name in names:
        if name not in manager.all_tasks:
            hint = suggest(name, manager.all_tasks)
            if len(hint) >= 200:  # it would list every task
                hint = "Check its name."
            raise UserError(f"{name} is neither a task of the harness nor a task's file. {hint}")
    return manager


def _scores(results: dict[str, Any], *, is_limited: bool) -> Iterator[Score]:
    for task, figures in results["results"].items():
        counts = results["n-samples"].get(task, {})
        samples = results["samples"].get(task, [])
        asked = sorted((s["doc_hash"], s["prompt_hash"], s["target_hash"]) for s in samples)
        for key, value in figures.items():
            metric, comma, variant = key.partition(",")
            if not comma or metric.endswith("_stderr") or not isinstance(value, int | float):
                continue
            error = figures.get(f"{metric}_stderr,{variant}")
            yield Score(
                task=task,
                questions=hashlib.sha256(repr(asked).encode()).hexdigest()[:16],
                metric=metric if variant == "none" else f"{metric} ({variant})",
                value=value,
                standard_error=error if isinstance(error, float) else None,
                items=counts.get("effective"),
                shots=results["n-shot"].get(task) or 0,
                is_limited=counts["effective"] < counts["original"] if counts else is_limited,
            )
