import os
import signal

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from training.toys import assert_identical, snapshot, toy_batches, toy_images, toy_model

from bittrue import InputError, RunError, calibrate, fit, prepare
from bittrue.training import state
from bittrue.training.methods import Method
from bittrue.training.scores import Score
from bittrue.training.signals import Interrupted
from bittrue.training.validation import Best

SOURCES = {
    "list": toy_batches,
    "generator": lambda: iter(toy_batches()),
    "dataset": lambda: TensorDataset(*toy_images(48)),
    "loader": lambda: DataLoader(TensorDataset(*toy_images(48)), 8, shuffle=True),
}


class StopAt(Method):
    """Sends this process a signal after a step, and counts steps as its state."""

    def __init__(self, step=None, number=signal.SIGTERM):
        self.step, self.number, self.seen = step, number, 0

    def after_step(self, step):
        self.seen += 1
        if step == self.step:
            os.kill(os.getpid(), self.number)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, saved):
        self.seen = saved["seen"]


@pytest.mark.parametrize("source", SOURCES)
def test_learns_from_any_source(source):
    outcome = fit(
        toy_model(), SOURCES[source](), SOURCES[source](), epochs=6, lr=0.05, batch_size=8
    )
    assert outcome.best.top1 > 95 and outcome.best.images == 48


@pytest.mark.parametrize(
    ("source", "step", "settings"),
    [
        ("loader", 8, {"optimizer": "adamw", "mixup": 0.4, "ema": 0.9}),
        ("dataset", 6, {"nesterov": True, "clip_grad": 0.5}),
        ("list", 1, {"optimizer_batch_size": 32, "precision": "float16"}),
    ],
)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_the_rest_is_bit_for_bit(tmp_path, source, step, settings, number):
    def run(method, file):
        model = toy_model(dropout=0.2)
        common = {"epochs": 3, "lr": 0.02, "batch_size": 8, "methods": [method], **settings}
        outcome = fit(model, SOURCES[source](), state_file=tmp_path / file, **common)
        return snapshot(model), outcome.resumed_at_step, method.seen

    whole, _, steps = run(StopAt(), "whole")
    with pytest.raises(Interrupted):
        run(StopAt(step, number), "parts")
    resumed, resumed_at, seen = run(StopAt(), "parts")
    assert (resumed_at, seen) == (step, steps)
    assert_identical(resumed, whole)


def test_the_start_is_kept_when_training_only_hurts():
    model = toy_model()
    fit(model, toy_batches(), epochs=6, lr=0.05)
    before = snapshot(model)
    wrong = [(images, (labels + 1) % 3) for images, labels in toy_batches()]
    assert fit(model, wrong, toy_batches(seed=1), epochs=2, lr=0.05).best_epoch == 0
    assert_identical(snapshot(model), before)


def test_accumulation_equals_a_larger_batch():
    large, small = toy_model(norm=False), toy_model(norm=False)
    fit(large, toy_batches(size=32), epochs=2, optimizer="sgd", lr=0.1)
    # 48 images end in a short step, which must be neither dropped nor underweighted.
    fit(small, toy_batches(size=8), epochs=2, optimizer="sgd", lr=0.1, optimizer_batch_size=32)
    torch.testing.assert_close(snapshot(small), snapshot(large))


def test_frozen_norms_keep_their_statistics_and_still_learn():
    model = toy_model()
    fit(model, toy_batches(), epochs=1, freeze_norms=True)
    assert not model[1].running_mean.any() and model[1].bias.any()


def test_clipping_bounds_the_step():
    model = toy_model(norm=False)
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    plain = {"optimizer": "sgd", "lr": 1, "wd": 0, "warmup": 0, "memory_format": "nchw"}
    fit(model, toy_batches(8), epochs=1, clip_grad=0.01, **plain)
    moved = torch.nn.utils.parameters_to_vector(model.parameters()).detach() - before
    assert float(moved.norm()) == pytest.approx(0.01, rel=1e-3)


def test_the_average_is_what_is_kept():
    plain, averaged, start = (toy_model(norm=False) for _ in range(3))
    fit(plain, toy_batches(8), epochs=1, lr=0.1)
    fit(averaged, toy_batches(8), epochs=1, lr=0.1, ema=0.1)
    torch.testing.assert_close(averaged[0].weight, 0.1 * start[0].weight + 0.9 * plain[0].weight)


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"epoch_size": 0.5}, [3, 6, 9]),
        ({"epoch_size": 16}, [2, 4, 6]),
        ({"prof": 1}, [1, 2, 3]),
        ({"start_epoch": 2}, [18]),
        ({"run_epochs": 2}, [6, 12]),
        ({"run_epochs": 9}, [6, 12, 18]),
    ],
)
def test_which_steps_run(settings, steps):
    records = fit(toy_model(), toy_batches(), epochs=3, **settings).records
    assert [record["step"] for record in records if record["kind"] == "train"] == steps


def test_divergence_stops_with_the_last_good_state(tmp_path):
    batches, file = toy_batches(), tmp_path / "state"
    fit(toy_model(), batches, epochs=3, run_epochs=1, state_file=file)
    good = file.read_bytes()
    batches[2][0][0] = float("nan")
    with pytest.raises(RunError, match="non-finite"):
        fit(toy_model(), batches, epochs=3, state_file=file)
    assert file.read_bytes() == good


def test_a_full_disk_stops_with_the_last_good_state(tmp_path, monkeypatch):
    def fill_up(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    file = tmp_path / "state"
    fit(toy_model(), toy_batches(), epochs=3, run_epochs=1, state_file=file)
    good = file.read_bytes()
    monkeypatch.setattr(state, "save_file", fill_up)
    with pytest.raises(RunError, match="No space left"):
        fit(toy_model(), toy_batches(), epochs=3, state_file=file)
    assert list(tmp_path.iterdir()) == [file] and file.read_bytes() == good


def test_damaged_state_is_named(tmp_path):
    (tmp_path / "state").write_bytes(b"not a state")
    with pytest.raises(InputError, match="damaged"):
        fit(toy_model(), toy_batches(), state_file=tmp_path / "state")


def test_the_callers_random_state_is_untouched():
    model, batches = toy_model(dropout=0.5), toy_batches()
    before = torch.get_rng_state()
    fit(model, batches, batches, epochs=1)
    assert torch.equal(torch.get_rng_state(), before)


def test_mistakes_are_explained():
    with pytest.raises(InputError, match="Did you mean epochs"):
        fit(toy_model(), toy_batches(), epocs=1)
    with pytest.raises(InputError, match="no training batches"):
        fit(toy_model(), [])
    with pytest.raises(InputError, match="teacher"):
        fit(toy_model(), [images for images, _ in toy_batches()])


@pytest.mark.parametrize(
    ("saw_images", "later", "kept"), [(False, 94.3, 0), (True, 94.3, 1), (True, 93.0, 0)]
)
def test_a_start_that_saw_the_validation_images_must_lead_clearly(saw_images, later, kept):
    best, model = Best(saw_images), torch.nn.Linear(1, 1)
    for epoch, top1 in enumerate((94.5, later, later - 0.1)):
        best.offer(model, Score(images=5000, top1=top1), epoch)
    assert best.epoch == kept


def test_a_float_model_with_a_strided_pointwise_stem_trains_channels_first():
    stem, layouts = torch.nn.Conv2d(3, 48, 1, 2), []
    stem.register_forward_hook(lambda _, inputs, result: layouts.append(result.is_contiguous()))
    model = torch.nn.Sequential(stem, torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    fit(model, [(torch.randn(2, 3, 224, 224), torch.arange(2))] * 5, epochs=1, progress=False)
    assert layouts == [True] * 5


@pytest.mark.parametrize("quantized", [False, True])
def test_batch_norm_and_single_images(quantized):
    model = toy_model().append(torch.nn.BatchNorm1d(3))
    if quantized:
        model = prepare(model.eval(), toy_images(2)[0], bn_fold="live")
        calibrate(model, toy_batches(), calibration="mse")
    records = fit(model, toy_batches(17), epochs=2).records
    assert [record["images"] for record in records if record["kind"] == "train"] == [17, 17]
    with pytest.raises(InputError, match="batch_size of 2"):
        fit(model, toy_batches(4, size=1), epochs=1)
    assert fit(model, toy_batches(4, size=1), epochs=1, freeze_norms=True).finished


@pytest.mark.parametrize(
    "form",
    [
        lambda images, labels: {"pixel_values": images, "labels": labels, "id": None},
        lambda images, labels: (images, labels[:, None]),
        lambda images, labels: (images, torch.eye(3)[labels]),
    ],
)
def test_other_forms_of_batches_train_alike(form):
    usual, other, batches = toy_model(), toy_model(), [form(*each) for each in toy_batches()]
    fit(usual, toy_batches(), toy_batches(), epochs=1)
    fit(other, batches, batches, epochs=1)
    assert_identical(snapshot(other), snapshot(usual))


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (lambda images, labels: (images, labels + 1), "Label 3 is beyond"),
        (lambda images, labels: (images, labels - 5), "Label -. is beyond"),
        (lambda images, labels: (images, labels / 2), "whole class numbers"),
        (lambda images, labels: (images, torch.ones(8, 3) / 3), "one-hot"),
        (lambda images, labels: (images, labels[:4]), "need 8 labels"),
        (lambda images, labels: (images, ["cat"] * 8), "class numbers"),
        (lambda images, labels: {"image": images, "kind": labels}, "kind"),
    ],
)
def test_a_bad_batch_is_explained_wherever_it_comes(form, message):
    *batches, last = toy_batches()
    with pytest.raises(InputError, match=message):
        fit(toy_model(), [*batches, form(*last)], epochs=1)
