import copy

import pytest
import torch
from nets import Residual, images
from training.toys import assert_identical, snapshot, toy_batches, toy_model

import bittrue
from bittrue.training.cluster import Cluster
from bittrue.training.distillation import teaching
from bittrue.training.methods import Timeline
from bittrue.training.scores import evaluate
from bittrue.training.settings import Hardware, Recipe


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


def test_features_are_compared_with_the_float_model_despite_equalization():
    model, x = Residual().eval(), images()
    q = bittrue.prepare(model, x, bits="w8a8", bn_fold="static")
    bittrue.calibrate(q, [x])
    teacher, recipe = q.float_copy(), Recipe(distillation=0, feature_distillation=1)
    distillation, features = teaching(q, teacher, recipe)
    assert features.layer == q.layers[-4].name and q.layers[-3].kind == "global_pool"

    def error():
        logits = q.train()(x)
        return features(distillation(torch.zeros(()), x, logits), x, logits)

    features.begin(Timeline(epochs=1, steps_per_epoch=1), 0)
    assert 0 < error() < 1e-3
    q.named_layers()["project.0"].weight.data.neg_()
    assert error() > 1e-2
    features.end()
    assert not q.listeners and not teacher.listeners
    assert len(teaching(q, model, recipe)) == 1  # The original module has no such layer.


def test_images_alone_are_scored_by_agreement():
    unlabelled = [batch for batch, _ in toy_batches()]
    outcome = bittrue.fit(calibrated(), unlabelled, unlabelled, epochs=1)
    assert outcome.best.top1 is None and outcome.best.agreement == 100
    assert outcome.records[1]["loss"] > 0


def test_live_statistics_are_measured_afresh_with_enough_data():
    q, batches = calibrated("w4a4", bn_fold="live"), toy_batches(2000, size=500)
    bittrue.fit(q, batches, epochs=1)
    (norm,), means = q.live_norms(), []
    kept = norm.running_mean.clone()
    assert norm.momentum == 0.1
    norm.momentum = 1.0
    for batch, _ in batches:
        q.train()(batch)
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
