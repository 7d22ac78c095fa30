"""gptlab sample, export and upload"""

import shlex
from pathlib import Path

import click

from gpt.cli.common import Folder, Number, Whole, echo, trust_option
from gpt.cli.reading import single_option
from gpt.console import printable
from gpt.errors import UserError

MODEL_HELP = (
    "MODEL is a run folder, a checkpoint folder, an export, a GPT-2 folder or Hub id, or a folder "
    "in the layout of Build a Large Language Model (from Scratch)."
)

device_option = click.option(
    "--device", type=click.Choice(["auto", "cuda", "mps", "cpu"]), default="auto", show_default=True
)
unfinished_option = click.option(
    "--allow-unfinished", is_flag=True, help="Take the weights of a run that has not completed."
)


@click.command(epilog=MODEL_HELP)
@click.argument("model")
@single_option(
    "--prompt", default=[""], help="The text to continue. Left out, a new document starts."
)
@click.option("--max-tokens", type=Whole(0), default=100, show_default=True)
@click.option("--temperature", type=Number(0), default=1.0, show_default=True, help="0 is greedy.")
@click.option("--top-k", type=Whole(0), help="Choose among this many likeliest tokens.")
@click.option(
    "--top-p",
    type=Number(0, 1, min_open=True),
    default=1.0,
    help="Choose among the fewest tokens that hold this much probability.",
)
@click.option("--seed", type=Whole(0), default=0, show_default=True)
@device_option
@trust_option
def sample(
    model: str,
    prompt: str,
    max_tokens: int,
    temperature: float,
    top_k: int | None,
    top_p: float,
    seed: int,
    device: str,
    trust_code: bool,
) -> None:
    """Continue a prompt, printing the text as it comes."""
    from gpt.inference.loading import load_model
    from gpt.inference.sampling import Sampling, stream_text
    from gpt.training.devices.device import inference_device

    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise UserError("--prompt is not UTF-8 text. Convert it, with iconv for example.")
    loaded = load_model(model, trust_code=trust_code)
    tokenizer = loaded.text_tokenizer()
    target = inference_device(device, loaded.model.config)
    how = Sampling(max_tokens, temperature, top_k, top_p, seed)
    click.echo(printable(prompt), nl=False)
    for text in stream_text(loaded.model.to(target), tokenizer, prompt, how):
        click.echo(printable(text), nl=False)
    echo()


@click.command(epilog=MODEL_HELP)
@click.argument("model")
@click.option("--out", type=Folder(path_type=Path), required=True, help="The folder to make.")
@click.option("--gguf", is_flag=True, help="Write OUT/model.gguf, or OUT if it ends in .gguf.")
@click.option("--overwrite", is_flag=True, help="Replace an export that is already there.")
@unfinished_option
@trust_option
def export(
    model: str, out: Path, gguf: bool, overwrite: bool, allow_unfinished: bool, trust_code: bool
) -> None:
    """Write a Hugging Face model folder, with a model card, or a file for llama.cpp."""
    from gpt.hub.export import export
    from gpt.hub.unfinished import refuse_unfinished
    from gpt.inference.loading import load_model

    loaded = load_model(model, trust_code=trust_code)
    if not allow_unfinished:
        refuse_unfinished(loaded, model)
    if gguf or out.suffix == ".gguf":
        from gpt.hub.gguf_file import export_gguf

        export_gguf(
            loaded,
            path := out if out.suffix == ".gguf" else out / "model.gguf",
            overwrite=overwrite,
        )
        options = f"--prompt The -n {loaded.model.config.context_length // 2}"
        echo(f"Run it with llama-completion --model {shlex.quote(str(path))} {options}")
        return
    remote_code = export(loaded, out, out.resolve().name, overwrite=overwrite)
    arguments = repr(str(out)) + ", trust_remote_code=True" * remote_code
    echo(f"Load it with AutoModelForCausalLM.from_pretrained({arguments})")


@click.command(epilog=MODEL_HELP)
@click.argument("model")
@click.argument("repo_id")
@click.option("--public", is_flag=True, help="Make a new repo public, or push to one that is.")
@click.option("--with-state", is_flag=True, help="Add the checkpoint, to resume the run elsewhere.")
@click.option(
    "--overwrite", is_flag=True, help="Replace files that are not gptlab's, or are newer."
)
@unfinished_option
@trust_option
def upload(
    model: str,
    repo_id: str,
    public: bool,
    with_state: bool,
    overwrite: bool,
    allow_unfinished: bool,
    trust_code: bool,
) -> None:
    """Export a model and push it to the Hub, privately by default."""
    from gpt.hub.unfinished import refuse_unfinished
    from gpt.hub.upload import upload
    from gpt.inference.loading import load_model

    loaded = load_model(model, trust_code=trust_code)
    if not allow_unfinished:
        refuse_unfinished(loaded, model)
    flags = {"public": public, "with_state": with_state, "overwrite": overwrite}
    echo(upload(loaded, repo_id, **flags, trust_code=trust_code))
