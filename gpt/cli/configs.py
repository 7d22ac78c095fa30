"""gptlab configs"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpt.cli.common import echo, echo_table, set_option, trust_option

if TYPE_CHECKING:
    from gpt.config import Config


@click.command()
@click.argument("config", required=False)
@set_option
@trust_option
def configs(config: str | None, overrides: tuple[str, ...], trust_code: bool) -> None:
    """List the shipped configs and studies.

    Given a CONFIG, print all its settings instead, including those that it leaves at their default.
    """
    from gpt.config.shipped import CONFIGS, STUDIES, shipped
    from gpt.records.run_folder import config_text

    if config:
        echo(config_text(_checked(config, overrides, trust_code)).rstrip())
        return
    for title, folder in (("Configs", CONFIGS), ("\nStudies", STUDIES)):
        echo(title)
        echo_table([(f"  {name}", _description(path)) for name, path in shipped(folder).items()])


def _checked(name: str, overrides: tuple[str, ...], trust_code: bool) -> "Config":
    from gpt.config.loading import build_config, read_settings

    settings = read_settings(name, overrides)
    config = build_config(settings)
    if not config.imports and not any(choice.options for choice in config.choices.values()):
        return config  # there are no parts to check, so there is no need to wait for torch

    from gpt.training.spec import Loader, resolve

    resolved = resolve(settings, Loader(trust_code)).config
    return resolved.model_copy(update={"imports": config.imports})


def _description(path: Path) -> str:
    """The comment on a file's first line."""
    line = path.read_bytes().decode("utf-8-sig", "replace").partition("\n")[0]
    return line.removeprefix("#").strip() if line.startswith("#") else ""
