"""docs/settings.md, written from the schema: python -m gpt.config.reference > docs/settings.md"""

import json

from gpt.config.schema import Config

INTRODUCTION = """\
# Settings

<!-- Written by `python -m gpt.config.reference`. Edit gpt/config/schema.py. -->

Every key of a [config](configs.md). A key marked *free* may change when a run is resumed; a change
to any other makes it another experiment. The keys that name a [part](parts.md) also take one of
your own, from a file that is listed under `imports`.
"""


def reference_page() -> str:
    lines = [INTRODUCTION]
    for name, section in Config().sections.items():
        lines += [f"## {name}\n", "| Key | Default | Meaning |", "| --- | --- | --- |"]
        for key, field in type(section).model_fields.items():
            default = "" if field.default is None else f"`{json.dumps(field.default)}`"
            meaning = " ".join(str(field.description).split())
            free = " *Free.*" if field.json_schema_extra else ""
            lines.append(f"| `{key}` | {default.replace(chr(34), '')} | {meaning}{free} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference_page(), end="")
