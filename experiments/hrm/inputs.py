"""Loads and checks all that the studies need, before any of them computes."""

from collections.abc import Mapping

import analysis
import convert
from convert import sources, weights
from experiments.cli import loading, terminal
from experiments.hrm import baselines, protocol
from experiments.hrm.bench import STATES, UNEDITED, Bench
from experiments.hrm.flags import HrmFlags
from hrm_jax import PuzzleModel, Reasoner, arc, sudoku, tasks
from hrm_jax.grids import Grids
from interventions import InputError

# The default puzzles go on from the bundled ones.
_GIVENS, _SEED = (25, 35), 2


def prepare(command: HrmFlags, studies: list[str]) -> Bench:
    """Returns the bench that these studies run on."""
    chosen = (
        protocol.QUICK if command.quick else protocol.PAPER if command.paper else protocol.DEFAULT
    )
    task, sizes = loading.task(command), {}
    if task.config.is_baseline:
        raise InputError(f"The studies need an HRM or a TRM. Give {command.model} to --baselines.")
    if command.quick or command.paper or (command.data, command.limit) == (None, None):
        uses = [use for study in studies for use in (study, *UNEDITED.get(study, ()))]
        sizes = {use: chosen.puzzles[use] for use in uses}
    data = _puzzles(command, task, sizes)
    model, steps = loading.reasoner(command, task, data)
    assert isinstance(model, Reasoner)
    model.check(data)
    others = _baselines(command, data) if "baselines" in studies else []
    return Bench(
        data, chosen, steps, model, sizes, studies, command.seed, others, _fitted(command, model)
    )


def _puzzles(command: HrmFlags, task: tasks.Task, sizes: Mapping[str, int]) -> Grids:
    counts = [count for count in (max(sizes.values(), default=0), command.limit) if count]
    if command.data is not None:
        with terminal.spinner("Reading"):
            data = tasks.read(task, command.data, min(counts, default=None))
        # An ARC task's test inputs are not independent, so each task gives only its first.
        return data[data.fields["pair"] == 0] if isinstance(data, arc.Pairs) else data
    with terminal.progress_bar("Generating puzzles") as progress:
        return task.generate(min(counts), _GIVENS, seed=_SEED, progress=progress)


def _baselines(command: HrmFlags, data: Grids) -> list[str]:
    bundled = sources.BASELINES if isinstance(data, sudoku.Puzzles) else ()
    named = list(dict.fromkeys(command.baselines or bundled))
    for source in named:
        if not isinstance(model := convert.load(source), PuzzleModel):
            raise InputError(f"{source} is a decoder, so it cannot be a baseline.")
        try:
            model.check(data)
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
    return named


def _fitted(command: HrmFlags, model: Reasoner) -> list[analysis.Probes | analysis.Autoencoder]:
    autoencoders = [analysis.Autoencoder.load(path) for path in command.sae]
    for path, autoencoder in zip(command.sae, autoencoders, strict=True):
        state = autoencoder.origin.site if autoencoder.origin.site in STATES else STATES[0]
        autoencoder.origin.require(analysis.Origin.of(model, state), str(path))
    if len({autoencoder.origin for autoencoder in autoencoders}) < len(autoencoders):
        raise InputError("--sae takes at most one autoencoder for each state.")
    if not command.probes:
        return [*autoencoders]
    probes = analysis.Probes.load(command.probes)
    probes.origin.require(analysis.Origin.of(model, "z_H"), str(command.probes))
    if any(len(network) > 1 for network in probes.networks.values()):
        raise InputError(
            f"{command.probes} holds MLPs, which have no directions. Give linear probes."
        )
    return [*autoencoders, probes]


def digest_of_others(bench: Bench, command: HrmFlags) -> str:
    """Fingerprints the baselines, probes and autoencoders that were loaded."""
    saved = [path for source in bench.baselines for path, _ in baselines.checkpoints(source)]
    files = [path.expanduser().read_bytes() for path in (*command.sae, command.probes) if path]
    return weights.digest([[weights.digest(convert.load(path)) for path in saved], files])
