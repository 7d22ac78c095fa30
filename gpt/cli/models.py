"""gptlab sample, export and upload"""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gpt.cli.common import Folder, Number, Whole, echo, trust_option
from gpt.cli.reading import single_option
from gpt.console import printable
from gpt.errors import UserError
from gpt.files import is_utf8

if TYPE_CHECKING:
    from gpt.inference.loading import LoadedModel

MODEL_HELP = (
    "MODEL is a run folder, a checkpoint folder, an exported model, a GPT-2 folder or Hub id, or a "
    'model folder made with the code of the book "Build a Large Language Model (from Scratch)".'
)

device_option = click.option(
    "--device",
    type=click.Choice(["auto", "cuda", "mps", "cpu"]),
    default="auto",
    help="Where to run the model. `auto` prefers a GPU.",
)
unfinished_option = click.option(
    "--allow-unfinished", is_flag=True, help="Use the weights even if the run has not completed."
)


@click.command(epilog=MODEL_HELP, context_settings={"show_default": True})
@click.argument("model")
@single_option(
    "--prompt", default=[""], show_default=False, help="The text to continue. Default: none."
)
@click.option("--max-tokens", type=Whole(0), default=100, help="The most tokens to generate.")
@click.option("--temperature", type=Number(0), default=1.0, help="0 takes the likeliest token.")
@click.option("--top-k", type=Whole(0), help="Choose only among this many likeliest tokens.")
@click.option(
    "--top-p",
    type=Number(0, 1, min_open=True),
    default=1.0,
    help="Choose only among the likeliest tokens that together have this much probability.",
)
@click.option("--seed", type=Whole(0), default=0, help="The same seed gives the same text.")
@device_option
@trust_option
def sample(model: str, prompt: str, device: str, trust_code: bool, **sampling: Any) -> None:
    """Continue a prompt, printing the text as it is generated."""
    from gpt.inference.loading import load_model
    from gpt.inference.sampling import Sampling, stream_text
    from gpt.training.devices.device import inference_device

    if not is_utf8(prompt):
        raise UserError("--prompt is not UTF-8 text. Convert it, with iconv for example.")
    loaded = load_model(model, trust_code=trust_code)
    tokenizer = loaded.text_tokenizer()
    target = inference_device(device, loaded.model.config)
    click.echo(printable(prompt), nl=False)
    for text in stream_text(loaded.model.to(target), tokenizer, prompt, Sampling(**sampling)):
        click.echo(printable(text), nl=False)
    echo()


@click.command(epilog=MODEL_HELP)
@click.argument("model")
@click.option("--out", type=Folder(path_type=Path), required=True, help="The folder to write.")
@click.option(
    "--gguf",
    is_flag=True,
    help="Write OUT/model.gguf for llama.cpp instead. OUT can also name a .gguf file.",
)
@click.option("--overwrite", is_flag=True, help="Replace an export that is already there.")
@unfinished_option
@trust_option
def export(
    model: str, out: Path, gguf: bool, overwrite: bool, allow_unfinished: bool, trust_code: bool
) -> None:
    """Export a model for transformers or for llama.cpp.

    By default it writes a Hugging Face model folder, with the tokenizer and a model card.
    """
    from gpt.hub.export import export

    loaded = _load_to_share(model, allow_unfinished, trust_code)
    if gguf or out.suffix == ".gguf":
        from gpt.hub.gguf_file import export_gguf

        path = out if out.suffix == ".gguf" else out / "model.gguf"
        export_gguf(loaded, path, overwrite=overwrite)
        options = f"--prompt The -n {loaded.model.config.context_length // 2}"
        echo(f"Run it with llama-completion --model {shlex.quote(str(path))} {options}")
        return
    has_remote_code = export(loaded, out, out.resolve().name, overwrite=overwrite)
    trust = ", trust_remote_code=True" if has_remote_code else ""
    echo(f"Load it with AutoModelForCausalLM.from_pretrained({str(out)!r}{trust})")


@click.command(epilog=MODEL_HELP)
@click.argument("model")
@click.argument("repo_id")
@click.option("--public", is_flag=True, help="Create a public repo, or push to a public one.")
@click.option("--with-state", is_flag=True, help="Add the checkpoint, to resume the run elsewhere.")
@click.option(
    "--overwrite", is_flag=True, help="Replace files that gptlab did not upload, or that are newer."
)
@unfinished_option
@trust_option
def upload(
    model: str, repo_id: str, allow_unfinished: bool, trust_code: bool, **flags: bool
) -> None:
    """Upload a model to the Hugging Face Hub.

    REPO_ID is USER/NAME. A new repo is private unless you add --public.
    """
    from gpt.hub.upload import upload

    loaded = _load_to_share(model, allow_unfinished, trust_code)
    echo(upload(loaded, repo_id, **flags, trust_code=trust_code))


def _load_to_share(model: str, allow_unfinished: bool, trust_code: bool) -> "LoadedModel":
    from gpt.hub.unfinished import refuse_unfinished
    from gpt.inference.loading import load_model

    loaded = load_model(model, trust_code=trust_code)
    if not allow_unfinished:
        refuse_unfinished(loaded, model)
    return loaded
