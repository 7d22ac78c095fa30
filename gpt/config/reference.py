"""Write the settings page from the schema: python -m gpt.config.reference > docs/settings.md"""

import json

from gpt.config.schema import Config

INTRODUCTION = """\
# Settings

<!-- Written by `python -m gpt.config.reference`. Edit gpt/config/schema.py. -->

This page lists every key of a [config](configs.md). You may change a key marked *Free* when you
resume a run. Changing any other key makes a different experiment, which needs its own run folder.
A key that names a [part](parts.md) also accepts your own, from a file listed under `imports`.
"""


def reference_page() -> str:
    lines = [INTRODUCTION]
    for name, section in Config().sections.items():
        lines += [f"## {name}\n", "| Key | Default | Meaning |", "| --- | --- | --- |"]
        for key, field in type(section).model_fields.items():
            unquoted = json.dumps(field.default).replace('"', "")
            default = "" if field.default is None else f"`{unquoted}`"
            meaning = " ".join(str(field.description).split())
            free = " *Free.*" if field.json_schema_extra else ""
            lines.append(f"| `{key}` | {default} | {meaning}{free} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference_page(), end="")
