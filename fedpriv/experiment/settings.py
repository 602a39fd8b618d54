"""Every setting of an experiment. `None` means that fedpriv chooses, or that it does not apply."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from fedpriv.experiment.rules import check_combination

BUILT_IN_SOURCES = ("demo", "imdb", "ag_news")
STRATEGIES = ("fedavg", "fedavgm", "fedadam", "fedprox")


def _without_nul(name: str) -> str:
    if "\0" in name:
        raise ValueError("must not hold a NUL character.")
    return name


Count = Annotated[int, Field(ge=1, le=10**9)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
# Far below this range, float32 norms underflow to zero and a gradient would pass unclipped.
LEAST_BOUND, MOST_BOUND = 1e-9, 1e9
Bound = Annotated[float, Field(ge=LEAST_BOUND, le=MOST_BOUND)]
Name = Annotated[str, Field(min_length=1), AfterValidator(_without_nul)]
Names = Annotated[list[Name], Field(min_length=1)]

T = TypeVar("T")


def chosen(value: T | None) -> T:
    """Read a setting that `with_defaults` has filled in."""
    if value is None:
        raise ValueError("the experiment's defaults have not been chosen yet")
    return value


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Data(Section):
    source: Name
    """demo, imdb, ag_news, a Hub id, a file, or a folder with one file per client."""
    text: Name | Names = "text"
    """The text column, or several to be joined."""
    label: Name = "label"
    """The label column."""
    person: Name | None = None
    """The column that says whose row it is, for `privacy.unit = "person"`."""
    labels: Annotated[list[Name], Field(min_length=2)] | None = None
    """The classes. Read from the data in a simulation, required in a deployment."""
    public_test: Name | None = None
    """A file of rows that are not secret, scored exactly at the server."""
    train_rows: Count | None = None
    """Train on a random subset of this many rows, or persons if they are the unit."""
    test_rows: Count | None = None
    """Score a random subset of this many rows, or persons if they are the unit."""
    holdout: Fraction | None = None
    """The share of its units that a client keeps for scoring when there are no test rows."""
    max_length: Annotated[int, Field(ge=2, le=131_072)] = 128
    """Texts are cut after this many tokens."""
    columns: Names | None = None
    """Column names, for a file with no header."""
    encoding: Name = "utf-8"
    """The encoding of text files."""
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """What separates the cells of a text file, where that is ambiguous."""
    sheet: Name | None = None
    """The sheet of a workbook that has several."""
    public: bool | None = None
    """Run a study: repeatable, scored exactly, and not protected. True for built-in data."""

    @field_validator("labels", mode="before")
    @classmethod
    def _numbers_as_names(cls, labels: Any) -> Any:
        if not isinstance(labels, list):
            return labels
        return [str(label) if type(label) is int else label for label in labels]

    @property
    def built_in(self) -> str | None:
        name = self.source.replace("-", "_")
        return name if name in BUILT_IN_SOURCES else None

    @property
    def is_study(self) -> bool:
        return self.built_in is not None if self.public is None else self.public


class Federation(Section):
    clients: Annotated[int, Field(ge=1, le=10**7)] | None = None
    """How many clients: 10, or one per file or column value."""
    partition: Literal["iid", "dirichlet", "column", "files"] | None = None
    """How rows fall to clients: iid, or files for a folder of files."""
    alpha: Positive | None = None
    """The Dirichlet concentration (0.5). The smaller, the more the clients' labels differ."""
    column: Name | None = None
    """The column whose values are the clients."""
    rounds: Annotated[int, Field(ge=1, le=10**6)] | None = None
    """Rounds of training."""
    clients_per_round: Count | None = None
    """Clients asked each round; their expected number under DP-FedAvg."""
    dropout: Share | None = None
    """The simulated chance that a client fails to answer in a round."""
    strategy: Annotated[str, Field(pattern=r"^(fed(avg|avgm|adam|prox)|[\w.]+:[\w.]+)$")] = "fedavg"
    """fedavg, fedavgm, fedadam, fedprox, dp-fedavg, or "module:Class"."""
    strategy_options: dict[str, bool | int | float | str] | None = None
    """Keyword arguments for a "module:Class" strategy."""
    server_learning_rate: Positive | None = None
    """The step size of fedavgm and fedadam."""
    server_momentum: Share | None = None
    """The momentum of fedavgm, or the first beta of fedadam (0.9)."""
    proximal_mu: Positive | None = None
    """How strongly fedprox holds a client to the round's model (0.01)."""

    @property
    def is_custom(self) -> bool:
        return self.strategy not in STRATEGIES


class Model(Section):
    name: Name | None = None
    """A Hub id or a folder."""
    task: Literal["classification", "causal-lm"] = "classification"
    """classification or causal-lm."""
    tune: Literal["head", "head+lora", "lora", "full"] | None = None
    """What is trained: a linear head, that and LoRA on the embeddings, LoRA, or everything."""
    lora_rank: Annotated[int, Field(ge=1, le=1024)] | None = None
    """The adapters' rank."""
    lora_alpha: Positive | None = None
    """The adapters' scale, as in PEFT."""
    lora_targets: Names | None = None
    """The layers that get adapters; PEFT's choice for the architecture otherwise."""
    lora_freeze_a: bool | None = None
    """Train only each adapter's B matrix, so that averaging adapters is exact."""
    dropout: bool | None = None
    """Whether the model's dropout is on in training."""

    @property
    def has_head(self) -> bool:
        return self.tune in ("head", "head+lora")


class Training(Section):
    batch_size: Count | None = None
    """A client's units in each step; their expected number under DP-SGD."""
    sample_rate: Annotated[float, Field(ge=1e-9, le=1)] | None = None
    """In place of `batch_size` under DP-SGD: each unit's chance to be in a step."""
    max_batch_size: Count | None = None
    """Cap DP-SGD's batches. It costs budget, and microbatches already bound memory."""
    local_steps: Count | None = None
    """A client's steps in a round. With one DP-SGD step, the optimizer runs at the server."""
    local_epochs: Count | None = None
    """In place of `local_steps`: passes over a client's rows in a round."""
    head_rounds: Annotated[int, Field(ge=0)] | None = None
    """Under head+lora, the first rounds train the head alone. Each must be one DP-SGD step."""
    optimizer: Literal["sgd", "adamw"] | None = None
    """sgd or adamw."""
    learning_rate: Positive | None = None
    """The optimizer's step size."""
    momentum: Share | None = None
    """SGD's momentum."""
    weight_decay: Annotated[float, Field(ge=0)] | None = None
    """Decoupled weight decay."""
    schedule: Literal["constant", "linear"] | None = None
    """Keep the learning rate constant, or lower it toward zero round by round."""
    average_last: Share | None = None
    """The final model is the mean of this share of the last rounds' models."""


class Privacy(Section):
    unit: Literal["record", "person", "client", "none"] = "record"
    """What is protected: a record, a person, a client, or none."""
    trust: Literal["local", "distributed", "central"] | None = None
    """Who adds the noise: each client (local), the clients together under masks, or the server."""
    epsilon: Annotated[float, Field(ge=0.001, le=1000)] | None = None
    """The budget of the whole run (3). Smaller is more private."""
    noise_multiplier: Annotated[float, Field(ge=0.05, le=10**6)] | None = None
    """In place of `epsilon`: the noise, as a multiple of `clip_norm`."""
    delta: Annotated[float, Field(ge=1e-12, lt=1)] | None = None
    """The smaller of 1e-5 and a tenth of one over the number of units."""
    clip_norm: Bound | None = None
    """The bound on one unit's contribution; the first bound, if it adapts."""
    clipping: Literal["fixed", "adaptive"] | None = None
    """Keep the bound fixed, or move it toward a quantile of the norms."""
    clip_quantile: Fraction | None = None
    """The share of contributions that an adaptive bound leaves whole (0.5)."""
    clip_learning_rate: Annotated[float, Field(gt=0, le=10)] | None = None
    """How fast an adaptive bound moves (0.2)."""
    min_clip_norm: Bound | None = None
    """The lower limit of an adaptive bound."""
    max_clip_norm: Bound | None = None
    """The upper limit of an adaptive bound."""
    count_noise_multiplier: Annotated[float, Field(ge=0.05, le=10**6)] | None = None
    """The noise on the adaptive bound's count. Left out, it takes a twentieth of the budget."""
    statistics_share: Share | None = None
    """The share of the budget spent on the head's feature and class statistics."""
    colluders: Annotated[int, Field(ge=0)] | None = None
    """Under distributed trust, how many clients may side with the server."""

    @property
    def is_private(self) -> bool:
        return self.unit != "none"

    @property
    def uses_dpsgd(self) -> bool:
        return self.unit in ("record", "person")


class Evaluation(Section):
    on: Literal["server", "clients"] | None = None
    """Who scores: the server on public rows if there are any, or else the clients."""
    metrics: Names | None = None
    """More metrics for public rows, by their names in the `evaluate` library."""
    every: Count | None = None
    """Rounds between exact scores. Noised scores come once, at the end."""


class Runtime(Section):
    workers: Annotated[int, Field(ge=0, le=100_000)] | None = None
    """Ray workers; 0 runs the clients in this process."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """auto, cpu or cuda."""
    gpus_per_worker: Annotated[float, Field(gt=0, le=1)] | None = None
    """The part of a GPU that each worker takes (1)."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """bfloat16 turns autocast on. Norms and noise keep their precision."""
    microbatch_size: Count | None = None
    """The most rows that go through the model at once."""
    ray_address: Name | None = None
    """The address of a running Ray cluster."""
    round_timeout: Positive | None = None
    """Seconds to wait for remote clients' replies (3600)."""


class Experiment(Section):
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Sets subsets, partitions and first weights; the noise too, but only in a study."""
    data: Data
    federation: Federation = Federation()
    model: Model = Model()
    training: Training = Training()
    privacy: Privacy = Privacy()
    evaluation: Evaluation = Evaluation()
    runtime: Runtime = Runtime()

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        check_combination(self)
        return self

    @property
    def scored_at_server(self) -> bool:
        if self.evaluation.on is not None:
            return self.evaluation.on == "server"
        return self.data.public_test is not None or bool(self.data.built_in and self.data.is_study)

    def settings(self) -> dict[str, Any]:
        """Every setting that has a value, by its dotted key."""
        sections = self.model_dump(exclude_none=True)
        return {"seed": sections.pop("seed")} | {
            f"{name}.{key}": value
            for name, section in sections.items()
            for key, value in section.items()
        }
