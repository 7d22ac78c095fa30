"""Write parts that were defined in a notebook or a script to a file, so that a run can keep them.

The file is made from the objects as they are now. Only the bodies of functions come from source
text, so it does not matter in which order the cells ran, or what was changed afterwards.
"""

import itertools
from collections.abc import Container

from gpt.errors import UserError
from gpt.model.registry import Parts
from gpt.parts.code import Code
from gpt.parts.notebook.check import check_copy
from gpt.parts.notebook.objects import CopyError
from gpt.parts.notebook.writer import Writer


def write_down(parts: Parts, taken: Container[str] = ()) -> Code:
    """One file that registers these parts, under a file name that is not `taken`."""
    writer, registrations = Writer(), []
    for (kind, name), factory in parts.items():
        try:
            registrations.append(f"gpt.register({kind!r}, {name!r})({writer.add(factory)})")
            check_copy(writer.text(), writer.definitions)
        except CopyError as error:
            raise UserError(
                f"A run keeps a copy of its parts, and none can be made of the {kind} {name}: "
                f"{error}. Change that, or put the part in a .py file and list that under "
                "`imports`."
            ) from error
    numbered = (f"notebook_parts_{number}.py" for number in itertools.count(2))
    files = itertools.chain(["notebook_parts.py"], numbered)
    file = next(file for file in files if file not in taken)
    return Code.of(file, writer.text() + "\n\n" + "\n".join(registrations) + "\n")
