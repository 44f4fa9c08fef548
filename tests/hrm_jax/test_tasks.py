"""A config names its task."""

import dataclasses

import pytest

import convert
import interventions as iv
from hrm_jax import Config, maze, tasks
from hrm_jax.maze.task import Maze
from interventions.extend import Identity
from tests.support import DATA


def test_a_task_brings_its_sizes_and_refuses_others():
    assert (Config(task="arc").vocab, Config(task="maze").cells) == (12, 900)
    assert [Config(vocab=n).task for n in (11, 6, 12, 7)] == ["sudoku", "maze", "arc", ""]
    with pytest.raises(ValueError, match="maze has 6 tokens, not 7"):
        Config(task="maze", vocab=7)
    with pytest.raises(iv.InputError, match="names no task"):
        tasks.of(Config(vocab=7))


@pytest.mark.parametrize("to", ["orbax", "torch"])
def test_a_task_of_ones_own_is_not_taken_for_one_with_as_many_tokens(to, tmp_path, monkeypatch):
    model = convert.load(DATA / "hrm-learned")
    before = Identity.of(model)
    model.config = model.config.model_copy(update={"task": "flood"})
    assert Identity.of(model) == before
    convert.save(model, tmp_path / "model", to=to)
    with pytest.raises(iv.InputError, match="'flood', which is not registered"):
        convert.task_of(tmp_path / "model")

    @dataclasses.dataclass(frozen=True, eq=False)
    class Floods(maze.Mazes):
        pass

    class Flood(Maze):
        name, puzzles = "flood", Floods

    monkeypatch.setattr(tasks, "BY_NAME", dict(tasks.BY_NAME))
    tasks.register(Flood)
    assert type(convert.task_of(tmp_path / "model")) is Flood
    assert tasks.of_puzzles(Floods(None, None)) is Flood
