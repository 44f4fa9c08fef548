"""What is laid out on the host. Nothing here compiles."""

import numpy as np
import pytest

import interventions as iv
from interventions.extend import UNEDITED, prepare
from tests import stored_runs
from tests.support import toy


def job_of(edits, model_and_data=None, **options):
    defaults = {"seed": 0, "precision": "highest", "lanes": None, "devices": None}
    return prepare(*(model_and_data or toy()), edits, **defaults | options)


def users(job, count):
    """Returns the site and the rank of each slot, and the conditions that use it."""
    return [
        (each.slot.site, each.slot.rank, np.flatnonzero(each.on(np.arange(count))).tolist())
        for each in job.plan.slot_plans
    ]


def test_a_baseline_comes_first_in_each_condition_and_does_not_move_its_start():
    job = job_of(iv.restore("h", step=iv.each([2, 4])), baseline=iv.noise("h", step=1))
    assert (len(job.grid.conditions), job.plan.baseline) == (2, 2)
    assert users(job, 3) == [("h", 0, [0, 1, 2]), ("h", 1, [0, 1])]
    assert job.plan.starts.tolist() == [2, 4, 1]
    assert job.plan.order.tolist() == [0, 1]
    for nothing in (None, iv.compose()):
        job = job_of(iv.restore("h", step=iv.each([2, 4])), baseline=nothing)
        assert (job.plan.baseline, job.plan.starts.tolist()) == (UNEDITED, [5, 5])


def test_a_run_that_is_read_lacks_the_baseline():
    edit = iv.patch("h_exit", step=iv.each([2, 3]), under=iv.zero("pre", step=1))
    job = job_of(edit, baseline=iv.patch("h", step=1, under=iv.zero("h_update", step=0)))
    assert users(job, len(job.plan.starts)) == [
        ("h", 0, [0, 1, 2]),
        ("h_exit", 0, [0, 1]),
        ("h_update", 0, [3]),
        ("pre", 0, [4, 5]),
    ]
    assert job.plan.slot_plans[0].unders(np.array([0, 1, 2, 4, -1])).tolist() == [3, 3, 3, -1, -1]


def test_a_baseline_must_be_one_run_of_every_example():
    with pytest.raises(iv.InputError, match=r"A baseline is one run, but .* sweeps 'step'"):
        job_of(iv.zero("h"), baseline=iv.zero("h", step=iv.each))
    with pytest.raises(iv.InputError, match="baseline takes one edit"):
        job_of(iv.zero("h"), baseline=[iv.zero("h")])
    model = stored_runs.decoder()
    with pytest.raises(iv.InputError, match="position=3 is not in example 0"):
        job_of(iv.zero("z"), (model, stored_runs.prompts(model)), baseline=iv.zero("z", position=3))
