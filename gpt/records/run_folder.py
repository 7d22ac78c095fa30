"""The layout of a run folder, and reading and writing its records."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from gpt import files
from gpt.config import Config
from gpt.config.origin import CONFIG_HEADER, has_our_header
from gpt.console import say
from gpt.errors import UserError
from gpt.records import markdown
from gpt.records.metrics import StepMetrics, are_metrics, read_metrics, to_lines
from gpt.records.older_formats import read_record
from gpt.records.pictures import RUN_PICTURES, foreign_pictures
from gpt.records.report import FORMAT_VERSION, LAST_LINE, RunReport

MANIFEST_FILE = "checkpoint.json"
WEIGHTS_FILE = "model.safetensors"
OPTIMIZER_FILE = "optimizer.safetensors"
METRICS_FILE = "metrics.jsonl"
LINKS = ("latest", "best")
STEP_NAME = re.compile(r"step-(\d+)")
LOCK_TEXT = re.compile(rb"(process \d+ on .*\n?)?")


def config_text(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False)


def is_checkpoint(folder: Path) -> bool:
    """Whether gptlab wrote the folder. Either the manifest or the weights may be damaged."""
    has_manifest = {"run_id", "fingerprints"} <= files.peek_json(folder / MANIFEST_FILE).keys()
    # Weights alone, which users copy and keep, are not a checkpoint.
    has_weights = b'{"gptlab":' in files.head(folder / WEIGHTS_FILE, 64)
    return has_manifest or (has_weights and (folder / OPTIMIZER_FILE).exists())


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics_file(self) -> Path:
        return self.path / METRICS_FILE

    @property
    def report_file(self) -> Path:
        return self.path / "report.json"

    @property
    def page_file(self) -> Path:
        return self.path / "report.md"

    @property
    def progress_file(self) -> Path:
        """Until a run ends, this holds its report as it was at launch."""
        return files.scratch(self.report_file, "progress")

    @property
    def lock_file(self) -> Path:
        return self.path / ".lock"

    @property
    def checkpoints_folder(self) -> Path:
        return self.path / "checkpoints"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints_folder / f"step-{step:08}"

    def checkpoints(self, before: int | None = None) -> list[Path]:
        """Newest first. The links are never relied on, as a copy may have dropped them."""
        steps = self._checkpoints_by_step()
        return [steps[n] for n in sorted(steps, reverse=True) if before is None or n < before]

    def listed_steps(self) -> str:
        return ", ".join(map(str, sorted(self._checkpoints_by_step()))) or "none"

    def _checkpoints_by_step(self) -> dict[int, Path]:
        steps = {}
        for path in self.checkpoints_folder.glob("step-*"):
            match = STEP_NAME.fullmatch(path.name)
            if match and is_checkpoint(path):
                steps[int(match[1])] = path
        for copy in self.copied_links():
            step = files.peek_json(copy / MANIFEST_FILE).get("step")
            if isinstance(step, int):
                steps.setdefault(step, copy)
        return steps

    def copied_links(self) -> list[Path]:
        """`latest` and `best`, if a copy that followed the links has made them real folders."""
        paths = (self.checkpoints_folder / name for name in LINKS)
        return [path for path in paths if not path.is_symlink() and is_checkpoint(path)]

    def report(self) -> RunReport | None:
        if not self.report_file.exists():
            return None
        try:
            return read_record(self.report_file, RunReport, FORMAT_VERSION)
        except ValueError as error:
            raise UserError(
                f"{self.report_file} is damaged or not gptlab's. Move it away and train again, "
                "which writes it anew from the last checkpoint, or choose another --run-dir."
            ) from error

    def latest_report(self) -> RunReport | None:
        """The final report if the run has ended, and otherwise one of its progress so far."""
        progress = files.peek_json(self.progress_file)  # first, as the run may end meanwhile
        report = self.report()
        if report or not progress:
            return report
        status = "running" if files.is_locked(self.lock_file) else "cut off"
        return RunReport.model_validate(progress | {"status": status}).as_of(self.metrics())

    def metrics(self) -> list[StepMetrics]:
        """If the run's own file is lost or cut short, the newest checkpoint's copy is used."""
        paths = [folder / METRICS_FILE for folder in (self.path, *self.checkpoints()[:1])]
        return max((read_metrics(path) for path in paths if path.exists()), key=len, default=[])

    def check_is_ours(self, remedy: str = "choose another --run-dir") -> None:
        """Refuse a folder in which we would write over, rename or delete somebody's own files."""
        if self.path.is_file():
            raise UserError(f"{self.path} is a file. Give --run-dir a folder.")
        page = markdown.read_if_ours(self.page_file, LAST_LINE)
        # A run's config is also what users copy to start another, so it proves nothing alone.
        has_records = self.metrics_file.exists() or self.report_file.exists() or self.checkpoints()
        is_ours: dict[Path, object] = {
            self.config_file: has_our_header(self.config_file) and has_records,
            self.metrics_file: are_metrics(self.metrics_file),
            self.report_file: "planned_steps" in files.peek_json(self.report_file),
            self.page_file: page,
            self.lock_file: LOCK_TEXT.fullmatch(files.head(self.lock_file)),
            self.checkpoints_folder: self.checkpoints_folder.is_dir(),
        }
        for path in self.checkpoints_folder.glob("*"):
            if path.name in LINKS and path.is_symlink():
                is_ours[path] = re.fullmatch(r"step-\d{8,}", path.readlink().name)
            elif path.name in LINKS or STEP_NAME.fullmatch(path.name):
                is_ours[path] = is_checkpoint(path)
        foreign = [path for path, ours in is_ours.items() if not ours and os.path.lexists(path)]
        foreign += foreign_pictures(self.path, RUN_PICTURES, page or "")
        files.refuse_foreign(foreign, remedy)

    def begin(self, config: Config, history: list[StepMetrics]) -> None:
        """Rewind the folder's records to the step at which training starts or resumes."""
        report = files.peek_json(self.report_file)
        logged = self.metrics_file.read_bytes().count(b"\n") if self.metrics_file.exists() else 0
        reached = max(logged, report.get("steps", 0))
        if reached > len(history):
            where = f"past step {len(history):,}" if history else "left"
            message = (
                f"{self.path} had reached step {reached:,}, but has no whole checkpoint {where}. "
                f"Steps {len(history) + 1:,} to {reached:,} are done again."
            )
            # Losing a few steps to a crash is normal. Only a larger loss keeps the old records.
            if report or not history:
                records = (self.config_file, self.metrics_file, self.report_file)
                kept = [files.set_aside(path, "earlier").name for path in records if path.exists()]
                message += f" The old records are kept as {', '.join(kept)}."
            say(message)
        files.write_whole(self.metrics_file, to_lines(history))
        files.write_whole(self.config_file, CONFIG_HEADER + config_text(config))
        # The page is deleted last, because `foreign_pictures` may need it to recognize pictures.
        for stale in (self.report_file, *(self.path / n for n in RUN_PICTURES), self.page_file):
            stale.unlink(missing_ok=True)

    def log(self, steps: list[StepMetrics]) -> None:
        with files.writing(self.metrics_file), self.metrics_file.open("a") as file:
            file.write(to_lines(steps))

    def finish(self, report: RunReport, history: list[StepMetrics]) -> None:
        """report.json is written last, so a run that has one has all its other files too."""
        self.check_is_ours()  # again, as hours may have passed
        files.sync(self.metrics_file)
        self.write_page(report, self.draw(report, history))
        files.write_whole(self.report_file, report.model_dump_json(indent=2) + "\n")
        self.progress_file.unlink(missing_ok=True)

    def draw(self, report: RunReport, history: list[StepMetrics]) -> dict[str, str]:
        from gpt.records.charts import draw_run

        return draw_run(self.path, history, report) if history else {}

    def write_page(self, report: RunReport, charts: dict[str, str]) -> None:
        files.write_whole(self.page_file, markdown.sealed(report.to_markdown(charts)))
