import copy

import pytest
import torch
from training.toys import assert_identical, snapshot, toy_batches, toy_model

import bittrue
from bittrue.training.cluster import Cluster
from bittrue.training.scores import evaluate
from bittrue.training.settings import Hardware


def calibrated(bits="w8a8", **options):
    model = toy_model()
    bittrue.fit(model, toy_batches(), epochs=6, lr=0.05, progress=False)
    q = bittrue.prepare(model, toy_batches()[0][0], bits=bits, **options)
    bittrue.calibrate(q, toy_batches())
    return q


def ranges(q):
    return [parameter.detach().clone() for parameter in q.range_parameters()]


def test_ranges_have_their_own_rate_and_no_decay():
    q = calibrated()
    groups = bittrue.param_groups(q, range_lr=0.123, weight_decay=0.5, decay_all=True)
    (own,) = (group for group in groups if group["name"] == "ranges")
    assert (own["lr"], own["weight_decay"]) == (0.123, 0)
    assert set(own["params"]) == set(q.range_parameters())
    assert sum(len(group["params"]) for group in groups) == len(list(q.parameters()))


def test_the_default_teacher_is_the_float_copy():
    by_default = calibrated("w4a4")
    explicit, without = copy.deepcopy(by_default), copy.deepcopy(by_default)
    bittrue.fit(by_default, toy_batches(), epochs=1)
    bittrue.fit(explicit, toy_batches(), epochs=1, teacher=explicit.float_copy())
    bittrue.fit(without, toy_batches(), epochs=1, distillation=0)
    assert_identical(snapshot(by_default), snapshot(explicit))
    assert not all(map(torch.equal, by_default.parameters(), without.parameters()))


def test_images_alone_are_scored_by_agreement():
    images = [images for images, _ in toy_batches()]
    outcome = bittrue.fit(calibrated(), images, images, epochs=1)
    assert outcome.best.top1 is None and outcome.best.agreement == 100
    assert outcome.records[1]["loss"] > 0


def test_live_statistics_are_measured_afresh_with_enough_data():
    q, batches = calibrated("w4a4", bn_fold="live"), toy_batches(2000, size=500)
    bittrue.fit(q, batches, epochs=1)
    (norm,), means = q.live_norms(), []
    kept = norm.running_mean.clone()
    assert norm.momentum == 0.1
    norm.momentum = 1.0
    for images, _ in batches:
        q.train()(images)
        means.append(norm.running_mean.clone())
    torch.testing.assert_close(kept, torch.stack(means).mean(0), rtol=0, atol=2e-3)


def test_evaluation_changes_no_state():
    q = calibrated("w4a4", bn_fold="live").train()
    before = snapshot(q)
    assert evaluate(q, toy_batches(11, size=4), Cluster(Hardware())).images == 11
    assert_identical(snapshot(q), before)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_trains_float32_ranges(precision):
    q = calibrated()
    before = ranges(q)
    outcome = bittrue.fit(q, toy_batches(), epochs=1, precision=precision, loss_scale=128)
    assert outcome.records[-1]["top1"] > 95
    assert all(parameter.dtype == torch.float32 for parameter in q.parameters())
    assert not all(map(torch.equal, ranges(q), before))


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_an_overflowed_step_changes_nothing(optimizer):
    q = calibrated()
    before = snapshot(q)
    bittrue.fit(
        q, toy_batches(), epochs=1, optimizer=optimizer, precision="float16", loss_scale=1e30
    )
    assert_identical(snapshot(q), before)
