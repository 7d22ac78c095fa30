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
    Fraction,
    FractionBelowOne,
    Names,
    NotNegative,
    Part,
    Positive,
    Section,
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

# Marks a setting that may change when a run is resumed, because it affects at most the rounding.
FREE: Any = Field(json_schema_extra={"free": True})


class ConflictError(ValueError):
    """Settings that are each valid but do not go together."""

    def __init__(self, message: str, *keys: str) -> None:
        super().__init__(message)
        self.keys = keys


class ModelConfig(Section):
    context_length: Annotated[Count, Field(le=2**20)] = 1024
    """The number of tokens in a sequence."""
    emb_dim: Annotated[Count, Field(le=2**16)] = 768
    """The width of the embeddings, and of the vectors that pass from block to block."""
    n_heads: Count = 12
    """The number of attention heads. It must divide `emb_dim`."""
    n_kv_heads: Count | None = None
    """The number of key and value heads, for grouped-query attention. Defaults to `n_heads`."""
    n_layers: Annotated[Count, Field(le=1000)] = 12
    """The number of transformer blocks."""
    vocab_size: Annotated[Count, Field(le=2**16)] = VOCAB_SIZES["gpt2"]
    """The number of token ids. Defaults to the tokenizer's: 50,257 for `gpt2`, 257 for `bytes`."""
    drop_rate: FractionBelowOne = 0.0
    """The dropout rate on the embeddings, the attention weights and each block's two outputs."""
    qkv_bias: bool = False
    """Give the query, key and value projections a bias."""
    bias: bool = True
    """Give the other linear layers in each block a bias."""
    tie_weights: bool = False
    """Use the token embeddings as the output head. This works best with `init: gpt2`."""
    embedding: Part = Choice("table")
    """The layer that turns token ids into vectors: `table` or `low_rank`."""
    block: Part = Choice("standard")
    """The transformer block. `standard` is attention and a feed-forward network, after norms."""
    attention: Part = Choice("softmax")
    """The attention layer. `softmax` is the usual causal multi-head attention."""
    head: Part = Choice("linear")
    """The output layer, which turns vectors into logits: `linear` or `low_rank`."""
    norm_type: Part = Choice("handrolled_layernorm")
    """The normalisation layer: one of the [norms](norms.md)."""
    norm_eps: Positive = 1e-5
    """A small number that the norm adds under its square root, to avoid dividing by zero."""
    norm_placement: Annotated[Literal["pre", "peri"], AnyCase] = "pre"
    """Where a block's norms go. `pre` is x + F(Norm(x)), and `peri` is x + Norm(F(Norm(x)))."""
    embedding_norm: bool = False
    """Also apply the norm to the embeddings, before the first block."""
    residual_precision: Annotated[Literal["fp32", "bf16"], AnyCase] = "fp32"
    """The residual stream's precision, `fp32` or `bf16`. `bf16` applies only to runs in bf16."""
    qk_norm: bool = False
    """Apply an RMSNorm to each head's queries and keys, whatever `norm_type` is."""
    positions: Part = Choice("learned")
    """How the model knows each token's position: `learned` embeddings or `rotary` (RoPE)."""
    rotary_base: Annotated[float, Field(gt=1)] = 10_000.0
    """The base (theta) of rotary positions. A larger base gives longer wavelengths."""
    feed_forward: Part = Choice("gelu")
    """The feed-forward network: `gelu`, `handrolled_gelu`, `squared_relu` or `swiglu`, which
    have about equally many weights, or `mixture` for a mixture of experts."""
    logit_cap: Positive | None = None
    """Squash the logits smoothly to between minus and plus this number. Off by default."""
    logit_cap_curve: Annotated[Literal["tanh", "algebraic"], AnyCase] = "tanh"
    """How a logit z is capped. `tanh` is cap × tanh(z / cap), and `algebraic` is
    cap × z / √(z² + cap²)."""
    init: Part = Choice("pytorch")
    """How the weights are initialised: `pytorch`, `gpt2` or `fan_in`."""
    zero_init: bool = False
    """Initialise the output layers of attention and of the feed-forward network to zero."""

    @property
    def head_dim(self) -> int:
        return self.emb_dim // self.n_heads

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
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
    """The position of the slice's first token in the validation file."""
    tokens: Count
    """The number of tokens to predict, rounded down to whole sequences."""

    @property
    def stop(self) -> int:
        return self.start + self.tokens


class DataConfig(Section):
    dataset: Annotated[Datasets, FREE] = "gpjt/fineweb-gpt2-tokens"
    """The dataset to train on: a folder in DATASETS, a Hugging Face Hub id to download, or a
    [mixture](data.md#mixtures) of several. On a resume its name may change, but not its tokens."""
    tokenizer: Annotated[Literal["gpt2", "bytes"], AnyCase] = "gpt2"
    """The tokenizer that made the token files: `gpt2`, or `bytes` (ids 0-255, and 256 for the
    end of a text)."""
    shuffle: bool = True
    """Train on the sequences in a random order, which follows from the seed and the epoch."""
    max_epochs: Annotated[Count, FREE] = 1
    """The most passes over the data. A run whose `train.tokens` needs more is refused."""
    validation: Slice | None = None
    """The part of the validation file that is scored at each checkpoint, as
    `{start: N, tokens: N}`. Defaults to at most 1,000,000 tokens from the file's first half."""
    test: Slice | None = None
    """The part of the validation file that is scored at the end, in the same form. Defaults to
    at most 19,660,800 tokens from the file's second half."""
    test_sets: Annotated[Names, FREE] = ()
    """More datasets to [measure a test loss on](data.md#more-test-sets)."""

    @property
    def weights(self) -> dict[str, float]:
        """Each dataset's weight. The run uses the first dataset's validation file."""
        return {self.dataset: 1} if isinstance(self.dataset, str) else dict(self.dataset)


class TrainConfig(Section):
    seed: Whole = 42
    """The random seed for the initial weights, the order of the data and dropout."""
    init_from: str | None = None
    """Start from the weights of this [model](continuing.md#from-a-models-weights)."""
    branch_from: str | None = None
    """[Continue from this checkpoint](continuing.md) as a new run, keeping its optimizer state,
    its step and its place in the data."""
    nudge: bool = False
    """Change each non-zero initial weight by the smallest possible amount. A study uses this to
    measure how much rounding alone changes a result."""
    tokens: Budget = "chinchilla"
    """How many tokens to train on, rounded up to whole steps. `chinchilla` is 20 per parameter."""
    batch_size: Annotated[Count, Field(le=2**20)] = 96
    """The number of sequences in one optimizer step, summed over all GPUs or processes."""
    microbatch_size: Annotated[CountOrAuto, FREE] = 12
    """The most sequences that one GPU takes in a forward pass, or
    [`auto`](performance.md#microbatches). Gradients are accumulated to make up the batch."""
    loss: Part = Choice("cross_entropy")
    """What training minimises. The losses that a run reports are always the cross-entropy."""
    optimizer: Part = Choice("adamw")
    """The optimizer: `adamw`, or `muon` for the blocks' matrices with AdamW for the rest."""
    learning_rate: NotNegative = 1.4e-3
    """The peak learning rate of AdamW, or of your own optimizer."""
    embedding_learning_rate: NotNegative | None = None
    """The peak learning rate of the embeddings and a tied head. Defaults to `learning_rate`."""
    head_learning_rate: NotNegative | None = None
    """The peak learning rate of an untied head's matrices. Defaults to `learning_rate`."""
    muon_learning_rate: NotNegative = 0.02
    """The peak learning rate of Muon."""
    learning_rate_scale: NotNegative = 1.0
    """A factor on all four learning rates, so that a study can tune them together."""
    muon_momentum: FractionBelowOne = 0.95
    """Muon's Nesterov momentum."""
    schedule: Part = Choice("cosine")
    """How the learning rate falls after the warm-up. `cosine` follows half a cosine wave.
    `warmup_hold_decay` stays at the peak, and then falls in a straight line."""
    decay_fraction: Fraction = 0.4
    """The fraction of the steps, at the end, over which `warmup_hold_decay` falls."""
    final_lr_fraction: Fraction = 0.1
    """The learning rate of the last step, as a fraction of the peak."""
    warmup_fraction: Fraction = 0.05
    """The fraction of the steps over which the learning rate rises to its peak."""
    warmup_steps: Whole | None = None
    """The length of the warm-up in steps. If you set it, it replaces `warmup_fraction`."""
    adam_beta1: FractionBelowOne = 0.9
    """The decay rate of AdamW's running average of the gradient."""
    adam_beta2: FractionBelowOne = 0.999
    """The decay rate of AdamW's running average of the squared gradient."""
    weight_decay: NotNegative = 0.01
    """The strength of decoupled weight decay, as in AdamW."""
    weight_decay_on: Annotated[Literal["all", "matrices"], AnyCase] = "all"
    """Which weights decay: `all`, or `matrices`, which leaves out norms, biases and embeddings."""
    clipping_max_norm: Positive | None = 3.5
    """Scale the gradient down to this norm whenever it is larger. `null` turns clipping off."""
    divergence_patience: Annotated[Count, FREE] = 30
    """The number of bad steps after which a run counts as [diverged](reliability.md#divergence)."""
    checkpoint_interval: Annotated[Count, FREE] = 617
    """The number of steps between checkpoints."""
    probe_interval: Annotated[Whole, FREE] = 0
    """The number of steps between [probes](norms.md#probes), which measure each layer. 0 is off."""
    keep_checkpoints: Annotated[Count, FREE] = 3
    """How many of the newest checkpoints to keep."""
    keep_best: Annotated[bool, FREE] = True
    """Also keep the checkpoint with the lowest validation loss."""
    keep_steps: Annotated[Steps, FREE] = ()
    """Also save at each of these steps, and keep those checkpoints."""
    device: Annotated[Literal["auto", "cuda", "mps", "cpu"], AnyCase, FREE] = "auto"
    """Where to train: `cuda`, `mps` or `cpu`. `auto` takes the first of those that is available."""
    assumed_gpu: Annotated[str, FREE] = "A100"
    """The GPU that `--dry-run` plans for, on a machine that has none."""
    assumed_gpu_count: Annotated[Annotated[Count, Field(le=4096)], FREE] = 8
    """The number of GPUs that `--dry-run` plans for, on a machine that has none."""
    precision: Annotated[Literal["auto", "bf16", "fp16", "tf32", "fp32"], AnyCase] = "auto"
    """The precision of the matmuls: `bf16`, `fp16`, `tf32` or `fp32`. `auto` takes the
    [fastest](performance.md#what-auto-chooses)."""
    compile: Annotated[Switch, FREE] = "auto"
    """Use `torch.compile`. `auto` compiles on CUDA, and on a CPU if that saves time."""
    loss_chunk: Annotated[Whole | None, FREE] = None
    """The loss holds the logits of this many tokens at once, and 0 means all. Fewer use less
    memory. Defaults to all in a compiled run on GPUs, and otherwise to at most 2,048."""
    deterministic: Annotated[bool, FREE] = True
    """Use only kernels that give exactly the same result every time."""
    collective_timeout: Annotated[Positive, Field(le=1e6), FREE] = 600
    """How many seconds one process waits for another that has stopped answering."""

    @property
    def parent(self) -> str | None:
        return self.branch_from or self.init_from


class WandbConfig(Section):
    project: Annotated[str | None, FREE] = None
    """Log to this [wandb](watching.md#weights--biases) project. Without one, wandb is off."""
    entity: Annotated[str | None, FREE] = None
    """The wandb team that owns the project. Defaults to your account's default team."""
    name: Annotated[str | None, FREE] = None
    """The run's name in wandb. Defaults to its folder's name, or in a study to its arm and seed."""
    group: Annotated[str | None, FREE] = None
    """The run's group in wandb. In a study, it defaults to the study's name."""
    job_type: Annotated[str | None, FREE] = None
    """A second level of grouping in wandb. In a study, it defaults to the arm's name."""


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
            # Set through __dict__, so that pydantic still reports the key as left out.
            sized = self.model.model_copy()
            sized.__dict__["vocab_size"] = VOCAB_SIZES[self.data.tokenizer]
            self.__dict__["model"] = sized
        return self

    @property
    def sections(self) -> dict[str, Section]:
        return {name: value for name, value in self if isinstance(value, Section)}

    @property
    def choices(self) -> dict[str, Choice]:
        """The chosen part of each kind."""
        sections = {kind: key.partition(".")[0] for kind, key in PART_KEYS.items()}
        return {kind: chosen(getattr(self, name), kind) for kind, name in sections.items()}

    def updated(self, **changes: Mapping[str, Any]) -> Self:
        """A copy with some keys changed, as in `config.updated(train={"seed": 1})`."""
        values = {name: {**dict(s), **changes.get(name, {})} for name, s in self.sections.items()}
        return self.model_validate(values | {"imports": self.imports})

    def differences(self, other: Self) -> dict[str, tuple[Any, Any]]:
        """The keys that make `other` a different experiment, each with both values."""
        ours, theirs = self.fixed_settings(), other.fixed_settings()
        pairs = {key: (ours.get(key, LEFT_OUT), theirs.get(key, LEFT_OUT)) for key in ours | theirs}
        return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}

    def fixed_settings(self) -> dict[str, Any]:
        """The settings that a resume may not change. Each option of a part has its own key."""
        settings = {
            f"{name}.{key}": value
            for name, section in self.sections.items()
            for key, value in section.model_dump().items()
            if not type(section).model_fields[key].json_schema_extra
        }
        for key in PART_KEYS.values():
            choice = Choice.read(settings[key])
            settings[key] = str(choice)
            settings |= {f"{key}.{option}": value for option, value in choice.options.items()}
        return settings
