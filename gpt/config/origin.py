"""Tell a config that gptlab stored from one that the user wrote."""

from pathlib import Path

from gpt import files

CONFIG_HEADER = "# Every setting of this run, resolved by gptlab.\n"
RECORDS = ("checkpoints", "metrics.jsonl", "report.json", "model.safetensors")


def has_our_header(config: Path) -> bool:
    return files.head(config).startswith(CONFIG_HEADER.strip().encode())


def came_with_a_model(config: Path) -> bool:
    """Whether it is a run folder's config or an export's recipe, whose imports need trust."""
    if config.name not in ("config.yaml", "recipe.yaml"):
        return False
    return has_our_header(config) or any((config.parent / name).exists() for name in RECORDS)
