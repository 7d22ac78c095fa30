"""Every setting of a run. The defaults are those of the reference experiment."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from gpt.config.choice import PART_KEYS, Choice, chosen
from gpt.config.values import (
    AnyCase,
    Budget,
    Count,
    CountOrAuto,
    Datasets,
    Names,
    NotNegative,
    Part,
    Positive,
    Section,
    Share,
    ShareBelowOne,
    Steps,
    Switch,
    Whole,
)

VOCAB_SIZES = {"gpt2": 50_257, "bytes": 257}
LEFT_OUT = "left out"
# The keys of `train` in which a branch may differ from its parent.
RATE_KEYS = ("learning_rate", "embedding_learning_rate", "head_learning_rate", "muon_learning_rate")
SCHEDULE_KEYS = (
    "schedule",
    "decay_fraction",
    "final_lr_fraction",
    "warmup_fraction",
    "warmup_steps",
)
BRANCH_KEYS = ("tokens", "learning_rate_scale", *RATE_KEYS, *SCHEDULE_KEYS)

# Marks a setting that may differ when a run is resumed: it changes at most the rounding.
FREE: Any = Field(json_schema_extra={"free": True})


class ConflictError(ValueError):
    """Settings that are each valid but do not go together."""

    def __init__(self, message: str, *keys: str) -> None:
        super().__init__(message)
        self.keys = keys


class ModelConfig(Section):
    context_length: Annotated[Count, Field(le=2**20)] = 1024
    """Tokens in a sequence."""
    emb_dim: Annotated[Count, Field(le=2**16)] = 768
    """Width of the residual stream."""
    n_heads: Count = 12
    """Attention heads. They must divide the width."""
    n_kv_heads: Count | None = None
    """Heads of keys and values, each shared by a group of queries. Left out: `n_heads`."""
    n_layers: Annotated[Count, Field(le=1000)] = 12
    """Transformer blocks."""
    vocab_size: Annotated[Count, Field(le=2**16)] = VOCAB_SIZES["gpt2"]
    """Left out, the tokenizer's: 50,257 or 257."""
    drop_rate: ShareBelowOne = 0.0
    """Dropout on the embeddings, the attention weights and each block's two outputs."""
    qkv_bias: bool = False
    """Give the query, key and value projections a bias."""
    bias: bool = True
    """Give the blocks' other linear layers a bias."""
    tie_weights: bool = False
    """Use the token embeddings as the head. Best with `init: gpt2`."""
    embedding: Part = Choice("table")
    """From token ids to vectors: a `table`, or `low_rank`."""
    block: Part = Choice("standard")
    """`standard` is attention and then a feed-forward network, each after a norm."""
    attention: Part = Choice("softmax")
    """`softmax` attention with several heads."""
    head: Part = Choice("linear")
    """From vectors to logits: `linear`, or `low_rank`."""
    norm_type: Part = Choice("handrolled_layernorm")
    """One of the [norms](norms.md)."""
    norm_eps: Positive = 1e-5
    """Added inside the norm's square root."""
    norm_placement: Annotated[Literal["pre", "peri"], AnyCase] = "pre"
    """`pre` is x + F(Norm(x)), and `peri` is x + Norm(F(Norm(x)))."""
    embedding_norm: bool = False
    """Put the embeddings through a norm too."""
    residual_precision: Annotated[Literal["fp32", "bf16"], AnyCase] = "fp32"
    """Of the residual stream. `bf16` applies only where the matrix products are in bf16."""
    qk_norm: bool = False
    """Put each head's queries and keys through an RMSNorm, whatever the `norm_type`."""
    positions: Part = Choice("learned")
    """`learned` embeddings, or `rotary`."""
    rotary_base: Annotated[float, Field(gt=1)] = 10_000.0
    """About the longest rotary wavelength, over 2π."""
    feed_forward: Part = Choice("gelu")
    """`gelu`, `handrolled_gelu`, `squared_relu` or `swiglu`, of about one size, or a `mixture`."""
    logit_cap: Positive | None = None
    """Bound the logits by this."""
    logit_cap_curve: Annotated[Literal["tanh", "algebraic"], AnyCase] = "tanh"
    """`tanh` is cap × tanh(z / cap), and `algebraic` is cap × z / √(z² + cap²)."""
    init: Part = Choice("pytorch")
    """How weights start: `pytorch`, `gpt2` or `fan_in`."""
    zero_init: bool = False
    """Start the two projections into the residual stream at zero."""

    @property
    def head_dim(self) -> int:
        return self.emb_dim // self.n_heads

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.n_heads % self.kv_heads:
            raise ConflictError(
                f"model.n_kv_heads ({self.kv_heads}) does not divide model.n_heads "
                f"({self.n_heads}). Choose a number that does.",
                "model.n_kv_heads",
                "model.n_heads",
            )
        if self.emb_dim % self.n_heads:
            fits = [n for n in range(1, 65) if self.emb_dim % n == 0]
            raise ConflictError(
                f"model.n_heads ({self.n_heads}) does not divide model.emb_dim ({self.emb_dim}). "
                f"Head counts that do: {', '.join(map(str, fits))}.",
                "model.n_heads",
                "model.emb_dim",
            )
        if self.positions == "rotary" and self.head_dim % 2:
            raise ConflictError(
                f"model.positions is rotary, which needs heads of an even width, not "
                f"{self.head_dim}. Change model.emb_dim or model.n_heads.",
                "model.positions",
            )
        if self.tie_weights and (self.head != "linear" or self.head.options):
            raise ConflictError(
                f"model.tie_weights makes the embeddings the head, so model.head ({self.head}) "
                "would not be used. Leave one of them out.",
                "model.tie_weights",
                "model.head",
            )
        return self


class Slice(Section):
    start: Whole = 0
    """Position of the slice's first token in the validation file."""
    tokens: Count
    """Tokens to predict, rounded down to whole sequences."""

    @property
    def stop(self) -> int:
        return self.start + self.tokens


class DataConfig(Section):
    dataset: Annotated[Datasets, FREE] = "gpjt/fineweb-gpt2-tokens"
    """The folder `DATASETS/<dataset>`, or a [mixture](data.md#mixtures). A Hub id is downloaded."""
    tokenizer: Annotated[Literal["gpt2", "bytes"], AnyCase] = "gpt2"
    """What made the token files: `gpt2`, or `bytes` (ids 0-255, and 256 for end of text)."""
    shuffle: bool = True
    """Visit the sequences in a seeded random order, a new one each epoch."""
    max_epochs: Annotated[Count, FREE] = 1
    """A token budget that needs more passes over the data is refused."""
    validation: Slice | None = None
    """Measured at each checkpoint. Left out: up to 1,000,000 tokens of the file's first half."""
    test: Slice | None = None
    """Measured at the end. Left out: up to 19,660,800 tokens of the file's second half."""
    test_sets: Annotated[Names, FREE] = ()
    """More datasets to [measure a test loss on](data.md#more-test-sets)."""

    @property
    def weights(self) -> dict[str, float]:
        """By dataset. The first one's validation file is the run's."""
        return {self.dataset: 1} if isinstance(self.dataset, str) else dict(self.dataset)


class TrainConfig(Section):
    seed: Whole = 42
    """Decides the initial weights, the data order and dropout."""
    init_from: str | None = None
    """Start from the weights of this [model](continuing.md#from-a-models-weights)."""
    branch_from: str | None = None
    """[Carry this checkpoint further](continuing.md), with its optimizer, step and data."""
    nudge: bool = False
    """Move every initial weight but the zeros to a neighbouring float: a study's control."""
    tokens: Budget = "chinchilla"
    """Tokens to train on, rounded up to whole steps. `chinchilla` is 20 per parameter."""
    batch_size: Annotated[Count, Field(le=2**20)] = 96
    """Sequences per step, over all ranks."""
    microbatch_size: Annotated[CountOrAuto, FREE] = 12
    """The most sequences that one rank takes at once, or [`auto`](performance.md#microbatches)."""
    optimizer: Part = Choice("adamw")
    """`adamw`, or `muon` for the blocks' matrices with AdamW for the rest."""
    learning_rate: NotNegative = 1.4e-3
    """The peak rate of AdamW, or of your own optimizer."""
    embedding_learning_rate: NotNegative | None = None
    """The peak rate of the embeddings, and so of a tied head. Left out: `learning_rate`."""
    head_learning_rate: NotNegative | None = None
    """The peak rate of an untied head's matrices. Left out: `learning_rate`."""
    muon_learning_rate: NotNegative = 0.02
    """Muon's peak rate."""
    learning_rate_scale: NotNegative = 1.0
    """Multiplies all four rates, so that a study can tune them with one grid."""
    muon_momentum: ShareBelowOne = 0.95
    """Muon's Nesterov momentum."""
    schedule: Part = Choice("cosine")
    """After the warm-up: half a `cosine`, or for `warmup_hold_decay` a hold and a straight fall."""
    decay_fraction: Share = 0.4
    """The share of steps over which `warmup_hold_decay` falls."""
    final_lr_fraction: Share = 0.1
    """The last step's rate, as a share of the peak."""
    warmup_fraction: Share = 0.05
    """The share of steps over which the rate rises to its peak."""
    warmup_steps: Whole | None = None
    """The same as a number of steps, in place of `warmup_fraction`."""
    adam_beta1: ShareBelowOne = 0.9
    """AdamW's decay of the gradient's mean."""
    adam_beta2: ShareBelowOne = 0.999
    """AdamW's decay of the gradient's square."""
    weight_decay: NotNegative = 0.01
    """Decoupled weight decay."""
    weight_decay_on: Annotated[Literal["all", "matrices"], AnyCase] = "all"
    """`all`, or `matrices`, which leaves out norms, biases and embeddings."""
    clipping_max_norm: Positive | None = 3.5
    """A longer gradient is scaled down to this norm. `null` turns clipping off."""
    divergence_patience: Annotated[Count, FREE] = 30
    """Bad steps after which a run counts as [diverged](reliability.md#divergence)."""
    checkpoint_interval: Annotated[Count, FREE] = 617
    """Steps between checkpoints."""
    probe_interval: Annotated[Whole, FREE] = 0
    """Steps between [probes](norms.md#probes) of every layer. 0 is off."""
    keep_checkpoints: Annotated[Count, FREE] = 3
    """How many of the newest checkpoints to keep."""
    keep_best: Annotated[bool, FREE] = True
    """Also keep the checkpoint with the lowest validation loss."""
    keep_steps: Annotated[Steps, FREE] = ()
    """Also save at each of these steps, and keep those checkpoints."""
    device: Annotated[Literal["auto", "cuda", "mps", "cpu"], AnyCase, FREE] = "auto"
    """`cuda`, `mps` or `cpu`. `auto` takes the first that exists."""
    assumed_gpu: Annotated[str, FREE] = "A100"
    """The GPU that a dry run plans for, on a machine that has none."""
    assumed_gpu_count: Annotated[Annotated[Count, Field(le=4096)], FREE] = 8
    """How many of them."""
    precision: Annotated[Literal["auto", "bf16", "fp16", "tf32", "fp32"], AnyCase] = "auto"
    """Of the matrix products. `auto` is the [fastest](performance.md#what-auto-chooses)."""
    compile: Annotated[Switch, FREE] = "auto"
    """Use `torch.compile`. `auto` does on CUDA, and on a CPU where that saves time."""
    loss_chunk: Annotated[Whole | None, FREE] = None
    """Rows of logits held at once; 0 is all. Left out: up to 2,048, all if compiled for GPUs."""
    deterministic: Annotated[bool, FREE] = True
    """Use only kernels that give the same bytes every time."""
    collective_timeout: Annotated[Positive, Field(le=1e6), FREE] = 600
    """Seconds that a rank waits for another that has stopped answering."""

    @property
    def parent(self) -> str | None:
        return self.branch_from or self.init_from


class WandbConfig(Section):
    project: Annotated[str | None, FREE] = None
    """Log to this [wandb](watching.md#weights--biases) project. Left out, wandb is off."""
    entity: Annotated[str | None, FREE] = None
    """The project's team. Left out, the account's default."""
    name: Annotated[str | None, FREE] = None
    """Left out: the run folder's, or in a study the run's arm and seed."""
    group: Annotated[str | None, FREE] = None
    """Left out in a study: the study's name."""
    job_type: Annotated[str | None, FREE] = None
    """A second level of grouping. Left out in a study: the arm."""


class Config(Section):
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    wandb: WandbConfig = WandbConfig()
    imports: tuple[str, ...] = ()
    """The Python files that register the user's own parts."""

    @model_validator(mode="after")
    def _vocabulary_follows_tokenizer(self) -> Self:
        if "vocab_size" not in self.model.model_fields_set:
            # Written past the freeze, so that the key still counts as left out.
            sized = self.model.model_copy()
            sized.__dict__["vocab_size"] = VOCAB_SIZES[self.data.tokenizer]
            self.__dict__["model"] = sized
        return self

    @property
    def sections(self) -> dict[str, Section]:
        return {name: value for name, value in self if isinstance(value, Section)}

    @property
    def choices(self) -> dict[str, Choice]:
        """By kind of part."""
        sections = {kind: key.partition(".")[0] for kind, key in PART_KEYS.items()}
        return {kind: chosen(getattr(self, name), kind) for kind, name in sections.items()}

    def updated(self, **changes: Mapping[str, Any]) -> Self:
        """A copy with some keys changed, as in `config.updated(train={"seed": 1})`."""
        values = {name: {**dict(s), **changes.get(name, {})} for name, s in self.sections.items()}
        return self.model_validate(values | {"imports": self.imports})

    def differences(self, other: Self) -> dict[str, tuple[Any, Any]]:
        """The keys that would make `other` another experiment, with both values."""
        ours, theirs = self.fixed_settings(), other.fixed_settings()
        pairs = {key: (ours.get(key, LEFT_OUT), theirs.get(key, LEFT_OUT)) for key in ours | theirs}
        return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}

    def fixed_settings(self) -> dict[str, Any]:
        """The settings that are not free. Each of a part's options is one."""
        settings = {
            f"{name}.{key}": value
            for name, section in self.sections.items()
            for key, value in section.model_dump().items()
            if not type(section).model_fields[key].json_schema_extra
        }
        for key in PART_KEYS.values():
            choice = Choice.read(settings[key])
            settings |= {key: str(choice)} | {f"{key}.{k}": v for k, v in choice.options.items()}
        return settings
