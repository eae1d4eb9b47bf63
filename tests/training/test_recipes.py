import math

import pytest
import torch
import torch.nn.functional as F
from training.toys import toy_batches, toy_model

from bittrue import InputError, param_groups
from bittrue.training.defaults import with_defaults
from bittrue.training.distillation import Distillation
from bittrue.training.feeds import split_batch
from bittrue.training.objective import supervise
from bittrue.training.schedules import rate_factor
from bittrue.training.settings import Hardware, Recipe, portion


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("cosine", [1, (1 + math.cos(math.pi / 4)) / 2, 0.5]),
        ("linear", [1, 0.75, 0.5]),
        ("polynomial", [1, 0.5625, 0.25]),
        ("step", [1, 0.1, 0.01]),
        ("constant", [1, 1, 1]),
    ],
)
def test_schedules_warm_up_and_then_fall(schedule, expected):
    recipe = Recipe(epochs=10, warmup=2, lr_schedule=schedule)
    factors = [rate_factor(recipe, step, 10) for step in (0, 9, 20, 40, 60)]
    assert factors == pytest.approx([0.05, 0.5, *expected])


def test_step_size_counts_epochs():
    recipe = Recipe(epochs=90, lr_schedule="step", lr_step_size=30)
    assert [rate_factor(recipe, step, 2) for step in (59, 60, 120)] == pytest.approx([1, 0.1, 0.01])


def test_rate_grows_as_bits_shrink_and_settings_win():
    rates = [with_defaults(Recipe(), bits=bits, trained=True).lr for bits in (16, 8, 4, 2, 1)]
    assert rates == sorted(rates) and rates[0] < rates[-1]
    mine = with_defaults(Recipe(lr=0.5, distillation=0), bits=8, trained=True)
    assert (mine.lr, mine.distillation) == (0.5, 0)
    assert with_defaults(Recipe(), bits=8, trained=True).distillation > 0
    assert with_defaults(Recipe(), bits=8, trained=False).distillation == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"batch_size": 0},
        {"lr": float("nan")},
        {"distillation": 2},
        {"nesterov": True, "optimizer": "adam"},
        {"epochs": 2, "start_epoch": 2},
    ],
)
def test_impossible_recipes_are_refused(settings):
    with pytest.raises(InputError, match=next(reversed(settings))):
        Recipe(**settings)


def test_devices_are_a_count_or_ids():
    choices = [Hardware(devices=text).device_choice() for text in ("2", "0,2", "1,", "[0, 1]")]
    assert choices == [2, [0, 2], [1], [0, 1]]
    with pytest.raises(InputError, match="devices"):
        Hardware(devices="two")


def test_an_epoch_size_of_one_is_everything():
    assert [portion(size, 200) for size in (0, 0.1, 1, 50, 999)] == [200, 20, 200, 50, 200]


def test_the_total_batch_is_kept_on_any_number_of_devices():
    recipe = Recipe(batch_size=32, optimizer_batch_size=96)
    assert [split_batch(recipe, 1000, n) for n in (1, 2, 6)] == [(32, 3), (24, 2), (16, 1)]
    assert split_batch(Recipe(batch_size=32), 11, 2) == (5, 1)
    with pytest.raises(InputError, match="5 devices"):
        split_batch(recipe, 1000, 5)


@pytest.mark.parametrize("decay_all", [False, True])
def test_decay_spares_norms_and_biases_unless_asked(decay_all):
    model = toy_model()
    optimizer = torch.optim.SGD(param_groups(model, decay_all=decay_all), 0.1, weight_decay=0.5)
    decays = {id(p): g["weight_decay"] for g in optimizer.param_groups for p in g["params"]}
    for name, parameter in model.named_parameters():
        is_weight = name in ("0.weight", "6.weight")
        assert decays[id(parameter)] == (0.5 if is_weight or decay_all else 0)


def test_mixup_blends_images_and_smoothed_labels_alike():
    images, labels = toy_batches()[0]
    loss, mixed, logits = supervise(
        toy_model(), images, labels, Recipe(mixup=1, label_smoothing=0.1)
    )
    share = ((mixed - images.roll(1, 0)) / (images - images.roll(1, 0))).median()
    hot = F.one_hot(labels).float()
    targets = 0.9 * (share * hot + (1 - share) * hot.roll(1, 0)) + 0.1 / 3
    assert 0.5 <= share < 1
    torch.testing.assert_close(loss, F.cross_entropy(logits, targets))


def test_distillation_is_the_divergence_from_the_teacher():
    images, _ = toy_batches()[0]
    teacher, logits = toy_model(), torch.randn(8, 3)
    loss = Distillation(teacher, weight=0.25, temperature=2)(torch.tensor(1.0), images, logits)
    wanted, given = (teacher(images) / 2).softmax(1), (logits / 2).softmax(1)
    divergence = (wanted * (wanted / given).log()).sum(1).mean()
    torch.testing.assert_close(loss, 0.75 + 0.25 * 4 * divergence.detach())
