"""Say what a study compared, fully enough to repeat it, and without this machine's paths."""

from typing import Any

from gpt.config import Config
from gpt.config.loading import flatten
from gpt.hub_client import is_hub_id
from gpt.optim.schedule import Schedule
from gpt.records.code_folder import CODE_FOLDER, DIFF_FILE
from gpt.records.local_paths import replace_paths, shortened, shown_key
from gpt.records.report import RunReport
from gpt.study.trials import Trial, Variant

PATH_KEYS = ("data.dataset", "data.test_sets", "train.init_from")


def arm_settings(variant: Variant, baseline: Variant | None) -> dict[str, Any]:
    """The settings that differ from the baseline's. For the baseline, from gptlab's defaults."""
    ours = _settings(variant.config) | _sources(variant)
    theirs = _settings(baseline.config) | _sources(baseline) if baseline else _settings(Config())
    differing = {key: value for key, value in ours.items() if theirs.get(key, ...) != value}
    return {key: shown(key, value) for key, value in differing.items()}


def shown(key: str, value: Any) -> Any:
    """The value with only the last part of each path in it."""

    def short(text: str) -> str:
        return text if key in PATH_KEYS and is_hub_id(text) else shortened(text)

    return replace_paths(value, short)


def _settings(config: Config) -> dict[str, Any]:
    tree = config.model_dump(
        mode="json", exclude={"wandb": True, "imports": True, "train": {"seed"}}
    )
    settings = {key.removesuffix(".name"): value for key, value, _ in flatten(tree, "")}
    return {shown_key(key): value for key, value in settings.items()}


def _sources(variant: Variant) -> dict[str, str]:
    sources = dict(variant.spec.code.checksums)
    if variant.spec.start:
        sources["starting weights"] = variant.spec.start.sha256
    return {name: f"SHA-256 {checksum[:12]}" for name, checksum in sources.items()}


def describe_setup(
    trial: Trial, own: RunReport | None, reports: list[RunReport], test_set: str | None
) -> dict[str, str]:
    """`trial` is one of the baseline's, `own` its report, and `reports` are those of all arms."""
    config = trial.variant.config
    model = config.model
    schedule = Schedule.of(config)
    dataset = shown("data.dataset", config.model_dump()["data"]["dataset"])
    setup = {
        "Model": f"{schedule.parameters:,} parameters: depth {model.n_layers}, width "
        f"{model.emb_dim}, {model.n_heads} heads, a context of {model.context_length:,}",
        "Budget": f"{schedule.tokens:,} tokens in {schedule.steps:,} steps, "
        f"{schedule.flops:.2g} FLOPs a run",
        "Data": f"{dataset}, by the {config.data.tokenizer} tokenizer",
    }
    if own:
        setup["Data"] += "".join(f"; {k} SHA-256 {v[:12]}" for k, v in own.checksums.items())
    if test_set:
        setup["Test"] = (
            f"the second half of the validation file of {shown('data.dataset', test_set)}"
        )
    elif own and own.test_tokens and own.config.data.test:
        start = own.config.data.test.start
        setup["Test"] = f"{own.test_tokens:,} tokens of the validation file, from {start:,}"
    if reports:
        setup["Code"] = "; ".join(dict.fromkeys(map(_code, reports)))
        if (trial.folder.path / CODE_FOLDER / DIFF_FILE).exists():
            setup["Code"] += f"; with the changes in each run's {CODE_FOLDER}/{DIFF_FILE}"
        setup["Hardware"] = "; ".join(dict.fromkeys(r.summary()["Hardware"] for r in reports))
    return setup


def _code(report: RunReport) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    commit = report.code.commit if report.code else None
    return versions + (f", gptlab's commit {commit[:12]}" if commit else "")
