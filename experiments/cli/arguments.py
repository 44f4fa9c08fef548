"""The commands and their flags. This imports nothing heavy, so that --help is quick."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any, Literal

from tyro.conf import Positional, arg

from experiments.cli.shared_flags import DType, ReasonerFlags, StudyFlags
from experiments.study import registry

StudyName: Any = Literal[tuple(registry.BY_NAME)]
_FLAGS_OF_STUDIES: Any = [entry.flags for entry in reversed(registry.ENTRIES)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Distributed:
    """The flags of every command that can run on several hosts."""

    coordinator: str | None = None
    """For several hosts: HOST:PORT of process 0, or auto under srun or on a Cloud TPU."""
    processes: int | None = None
    """How many processes there are."""
    process: int | None = None
    """This one's number, from 0."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sweep(Distributed):
    """Run any sweep from a file. Run the same command again to resume."""

    spec: Positional[Annotated[Path, arg(metavar="SPEC")]]
    """A TOML file."""
    dry_run: bool = False
    """Check the file and print its rows, FLOPs, memory and disk. No decoder's weights load."""
    device: Literal["h100"] | None = None
    """For --dry-run: compile for this GPU, which need not be here, and model the least time."""
    cards: int | None = None
    """For --device: how many. By default those of --mesh, or one."""
    device_memory: float | None = None
    """For --dry-run: plan for GPUs of this many GB, of which JAX takes 75% by default."""
    shard: str | None = None
    """i/n runs only part i, from 0, of n, into a subfolder. See merge."""
    mesh: str | None = None
    """Such as 2x4: two copies of the weights, each over four devices. By default, as they fit."""
    model: str | None = None
    """In place of the file's. A hub id may pin its revision, as ID@REVISION."""
    data: str | None = None
    """In place of the file's."""
    fields: Annotated[str | None, arg(metavar="FIELD=NAME,...")] = None
    """For a decoder: the data's own names for its fields, in place of the file's."""
    ids: bool = False
    """For a decoder: the answers and foils are token ids."""
    bos: bool = False
    """For a decoder: start each prompt with the tokenizer's BOS, if it adds none itself."""
    mid_word: bool = False
    """For a decoder: allow an answer that goes on with the prompt's last word or number."""
    skip_unaligned: bool = False
    """For pairs: leave out those whose tokens do not line up, and list them in the report."""
    limit: int | None = None
    """In place of the file's."""
    seed: int | None = None
    """In place of the file's."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """In place of the file's."""
    out: Path | None = None
    """The folder for results; by default one under runs/."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Merge:
    """Join the shards of a sweep, and write its results. Gaps and overlaps are refused."""

    shards: Positional[Annotated[tuple[Path, ...], arg(metavar="DIR [DIR ...]")]]
    """The shards' folders, or the --out that holds them."""
    out: Path | None = None
    """The folder for results; by default the one that holds the shards."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Demo(ReasonerFlags):
    """Zero each state of the bundled HRM at each step, offline, and write a report."""

    data: str = "bundled"
    """A puzzle file, a built dataset folder, or bundled."""
    out: Path | None = None
    """The folder for results; by default one under runs/."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study(*_FLAGS_OF_STUDIES):  # type: ignore[misc]
    """Run a study of HRM, all of its paper's, or that of rhymes or of indirect objects."""

    name: Positional[StudyName]
    """The study."""

    def own_flags(self) -> StudyFlags:
        """Returns just the flags that the named study takes."""
        flags = registry.BY_NAME[self.name].flags
        return flags(**{x.name: getattr(self, x.name) for x in dataclasses.fields(flags)})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Solve(ReasonerFlags):
    """Run a reasoner on puzzles and show the boards."""

    data: Positional[Annotated[str, arg(name="file", metavar="FILE")]]
    """A puzzle file, a built dataset folder, or bundled."""
    halt: bool = False
    """Answer at the step where the halting head stops."""
    variants: int = 1
    """For ARC: how many variants of each task to run, and let vote."""
    show: int = 3
    """How many puzzles to draw in the terminal."""
    out: Path | None = None
    """A folder for results and a report; by default nothing is written."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnPairs:
    """The flags of every command that runs a decoder on pairs of prompts."""

    model: str
    """A decoder, such as GPT-2, Pythia, Llama, Qwen or Gemma: a hub id, ID@REVISION or a folder."""
    data: Path
    """JSON Lines, JSON or CSV, with clean, corrupt, answer and perhaps foil."""
    fields: Annotated[str | None, arg(metavar="FIELD=NAME,...")] = None
    """The file's own names for any of those, such as corrupt=corrupted,foil=bad."""
    ids: bool = False
    """The answers and foils are token ids."""
    chat: bool = False
    """Put each prompt in the model's chat template."""
    mid_word: bool = False
    """Allow an answer that goes on with the prompt's last word or number."""
    bos: bool = False
    """Start each prompt with the tokenizer's BOS, if it adds none itself."""
    skip_unaligned: bool = False
    """Leave out pairs whose tokens do not line up, and list them in the report."""
    limit: int | None = None
    """Use only the first pairs of each file."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The type to compute in."""
    mesh: str | None = None
    """Such as 2x4: two copies of the weights, each over four devices. By default, as they fit."""
    out: Path | None = None
    """The folder for results; by default one under runs/."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Patch(Distributed, OnPairs):
    """Map where a decoder carries the difference between pairs of prompts."""

    site: str | None = None
    """Such as resid_pre (the default), attn_out or mlp_out; or z, q, k or v for heads."""
    direction: Literal["denoise", "noise"] = "denoise"
    """denoise puts clean activations into the corrupt run; noise is the reverse."""
    method: Literal["exact", "attribution", "path"] = "exact"
    """attribution estimates the grid from gradients; path patches each head's direct path."""
    layer: str | None = None
    """each (the default), all, or the ones to take in turn, such as 0,5,10-15."""
    position: str | None = None
    """The same. The default is each, or all at a site with heads."""
    head: str | None = None
    """The same, at a site with heads. The default is each."""
    last: int | None = None
    """Take this many positions from the end, which aligns prompts of different lengths."""
    holding: tuple[str, ...] = ()
    """Take the token that holds each of these pieces of text."""
    occurrence: int | None = None
    """Which match of that text, from 0 or from the end."""
    named: tuple[str, ...] = ()
    """Take the tokens of the text in each of these columns, such as subject or subject.last."""
    receiver: str | None = None
    """For path: logits (the default), or heads' inputs, such as q:12.3,k:13.0 for layers 12, 13."""
    through_mlps: bool = False
    """For path: let the MLPs on the way respond."""
    integrate: int = 0
    """For attribution: the points of integrated gradients."""
    seed: int = 0
    """Kept in the manifest. Nothing in a patching grid is random."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Circuit(OnPairs):
    """Score a decoder's edges on pairs of prompts, and test the circuits that they make."""

    test: Path | None = None
    """Other pairs to run the circuits on. By default each half of the data tests the other."""
    method: Literal["eap", "eap-ig", "exact", "mask"] = "eap-ig"
    """eap and eap-ig estimate from gradients, exact cuts each edge, and mask learns a ranking."""
    integrate: int | None = None
    """For eap-ig: the points of integrated gradients; by default 5."""
    top: int | None = None
    """For exact: cut only this many edges, the strongest by eap-ig. The rest keep its estimates."""
    aim: Literal["match", "raise"] | None = None
    """For mask: match the model's output (the default), or raise the metric as far as it goes."""
    updates: int | None = None
    """For mask: how many; by default 500."""
    metric: Literal["logit-diff", "log-prob", "kl"] | None = None
    """What the edges explain. By default logit-diff, or log-prob if there are no foils."""
    ablation: Literal["patch", "mean"] = "patch"
    """What a cut edge carries: its value in the corrupt run, or its mean over those runs."""
    random: int = 3
    """How many random rankings to compare with."""
    draw: int = 50
    """How many edges the report draws."""
    seed: int = 0
    """For the halves, the random rankings and the mask."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Convert:
    """Write a checkpoint as Orbax, or in the format that PyTorch code reads."""

    source: Positional[Annotated[str, arg(metavar="SRC")]]
    """A checkpoint file or folder, a training run, a hub id or ID@REVISION, or bundled."""
    destination: Positional[Annotated[Path, arg(metavar="DST")]]
    """A new folder."""
    to: Literal["orbax", "torch"] = "orbax"
    """The format to write."""
    repeat: str | None = None
    """For a decoder: layers to loop in what is written, such as 4-7."""
    loops: int | None = None
    """How many times those run, or a looped decoder's own. By default twice, or as before."""
    config: Path | None = None
    """Upstream's all_config.yaml, if it is not beside the weights."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Verify:
    """Compare a port with PyTorch, by step or by layer. Exits with 1 if they differ."""

    source: Positional[Annotated[str, arg(metavar="SRC")]]
    """A checkpoint file or folder, a training run, a hub id or ID@REVISION, or bundled."""
    config: Path | None = None
    """Upstream's all_config.yaml, if it is not beside the weights."""
    data: str | None = None
    """Puzzles to compare on; by default a few are generated."""
    limit: int = 4
    """How many of those puzzles to use."""
    steps: int | None = None
    """Steps to compare; by default the model's own number."""
    length: int | None = None
    """For a decoder: how many random tokens to compare on; by default 96."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The type that you will run the model in."""
    seed: int = 0
    """For the generated puzzles or tokens."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Train(Distributed):
    """Train a reasoner. Run the same command again to resume."""

    config: Positional[Annotated[str, arg(metavar="CONFIG")]]
    """A TOML file, or a shipped config such as bundled, hrm-sudoku or small-gru."""
    data: Path | None = None
    """Puzzles to train on, in place of the config's."""
    seed: int | None = None
    """In place of the config's."""
    dtype: DType | None = None
    """In place of the config's."""
    until: int | None = None
    """Save and stop after this update; the run can be resumed."""
    out: Path | None = None
    """The folder for checkpoints; by default one under runs/."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Puzzles:
    """Generate uniquely solvable Sudoku or mazes, as CSV, or toy ARC tasks, as JSON."""

    count: Annotated[int, arg(aliases=["--limit"])] = 100
    """How many to make."""
    task: Literal["sudoku", "maze", "arc"] = "sudoku"
    """What to make."""
    givens: str = "30-35"
    """For Sudoku: a number of givens, or a range."""
    side: int = 30
    """For mazes: the cells along each edge."""
    shortest: int | None = None
    """For mazes: the fewest moves; by default 111 at a side of 30, else twice the side."""
    seed: int = 0
    """The same seed gives the same puzzles."""
    out: Path | None = None
    """A new file; by default, standard output."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Identifiers:
    """Rebuild the identifiers.json that says which row of a TRM belongs to which ARC task."""

    subsets: Positional[Annotated[tuple[Path, ...], arg(metavar="FILE [FILE ...]")]]
    """Each subset's *_challenges.json, in the order in which the dataset was built."""
    variants: int = 1000
    """The builder's --num-aug."""
    out: Path = Path("identifiers.json")
    """A new file."""


Command = (
    Demo
    | Solve
    | Study
    | Patch
    | Circuit
    | Sweep
    | Merge
    | Convert
    | Verify
    | Train
    | Puzzles
    | Identifiers
)
