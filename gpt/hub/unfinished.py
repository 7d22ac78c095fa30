"""Tell the weights of a run that has completed from those of one that has not."""

from gpt.errors import UserError
from gpt.inference.loading import LoadedModel
from gpt.records.checkpoint import METRICS_FILE
from gpt.records.divergence import blown_up_since
from gpt.records.metrics import read_metrics


def why_unfinished(loaded: LoadedModel) -> str | None:
    """None for any checkpoint of a completed run, and for a model that has no run."""
    run = loaded.run
    report = loaded.run_report()
    if run is None or (report and report.status == "completed"):
        return None
    place = f"these weights are from step {run.step:,} of {loaded.planned_steps:,}"
    diverged_at = report.diverged_at if report else None
    if loaded.manifest and not diverged_at:
        diverged_at = blown_up_since(read_metrics(loaded.folder / METRICS_FILE), run.config)
    if diverged_at:
        return f"its loss diverged at step {diverged_at:,}, and {place}"
    if run.step != loaded.planned_steps:
        return place
    # Without a report, as in an export, reaching the last step counts as finished.
    return f"{place}, but the run has not been tested" if report else None


def refuse_unfinished(loaded: LoadedModel, name: str) -> None:
    reason = why_unfinished(loaded)
    if reason:
        raise UserError(
            f"{name} is unfinished: {reason}. Use a run that has completed, or add "
            "--allow-unfinished to take these weights as they are."
        )
