"""gptlab configs"""

from pathlib import Path

import click

from gpt.cli.common import echo, echo_table, set_option


@click.command()
@click.argument("config", required=False)
@set_option
def configs(config: str | None, overrides: tuple[str, ...]) -> None:
    """List the shipped configs and studies.

    With a CONFIG, print every setting of it instead.
    """
    from gpt.config import load_config
    from gpt.config.shipped import CONFIGS, STUDIES, shipped
    from gpt.records.run_folder import config_text

    if config:
        echo(config_text(load_config(config, overrides)).rstrip())
        return
    for title, folder in (("Configs", CONFIGS), ("\nStudies", STUDIES)):
        echo(title)
        echo_table([(f"  {name}", _description(path)) for name, path in shipped(folder).items()])


def _description(path: Path) -> str:
    """The comment on a file's first line."""
    line = path.read_bytes().decode("utf-8-sig", "replace").partition("\n")[0]
    return line.removeprefix("#").strip() if line.startswith("#") else ""
