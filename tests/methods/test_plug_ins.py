"""What every method promises, whichever loop runs it."""

import copy
import json
from pathlib import Path

import pytest
import torch
from methods.setups import SETUPS, batches, setup, step_on, stepper
from nets import exported, images
from pipeline.scenes import output, python
from torch.utils._python_dispatch import TorchDispatchMode

import bittrue

TESTS = Path(__file__).parents[1]
each_method = pytest.mark.parametrize("name", SETUPS)


def assert_same(q, other):
    torch.testing.assert_close(q.state_dict(), other.state_dict(), rtol=0, atol=0)


@each_method
def test_fit_resumes_bit_for_bit(name, tmp_path):
    def fitted(**settings):
        q, methods = setup(name)
        common = {"epochs": 2, "lr": 0.02, "distillation": 0, "progress": False}
        bittrue.fit(q, batches(), methods=methods, **common, **settings)
        return q

    whole, paused = fitted(), fitted(state_file=tmp_path / "state", run_epochs=1)
    assert not torch.equal(whole.weighted_layers()[1].weight, paused.weighted_layers()[1].weight)
    assert_same(fitted(state_file=tmp_path / "state"), whole)
    assert not any(each.observer or each.delayed for each in paused.quantizers())


def test_resuming_with_other_methods_is_refused(tmp_path):
    q, methods = setup("cbp")
    settings = {"epochs": 2, "state_file": tmp_path / "state", "progress": False}
    bittrue.fit(q, batches(1), methods=methods, run_epochs=1, **settings)
    with pytest.raises(bittrue.InputError, match="other training methods"):
        bittrue.fit(q, batches(1), **settings)


@pytest.mark.parametrize("name", ["cbp", "mindspore", "freeze"])
def test_a_loop_of_ones_own_resumes(name):
    (q, methods), (other, other_methods) = setup(name), setup(name)
    driver, resumed = (
        stepper(q, methods, 0.01, steps=8),
        stepper(other, other_methods, 0.01, steps=8),
    )
    for x, _ in batches(3):
        step_on(q, driver, x)
    other.load_state_dict(q.state_dict())
    resumed.load_state_dict(copy.deepcopy(driver.state_dict()))
    for x, _ in batches(5):
        step_on(q, driver, x)
        step_on(other, resumed, x)
    assert_same(q, other)


class Reads(TorchDispatchMode):
    """Counts what would make the host wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        waits = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
        self.count += any(tag in function.tags for tag in waits)
        return function(*args, **(kwargs or {}))


@each_method
def test_a_step_never_reads_from_the_device(name):
    q, methods = setup(name)
    driver = stepper(q, methods, 0.01)
    q.require_calibration()
    with Reads() as reads:
        step_on(q, driver, images())
        assert reads.count == 0
        float(images().sum())
    assert reads.count == 1


@each_method
def test_zero_gammas_train_in_half_precision(name):
    q, methods = setup(name, zero_gamma=True)
    settings = {"precision": "float16", "loss_scale": 64, "optimizer_batch_size": 8}
    bittrue.fit(q, batches(), methods=methods, epochs=1, progress=False, distillation=0, **settings)
    assert all(each.isfinite().all() for each in q.state_dict().values())
    assert q.named_layers()["b.0"].norm.weight.any()


@pytest.mark.parametrize("name", ["cbp", "ti", "mindspore"])
def test_the_export_is_verified(name, tmp_path):
    q, methods = setup(name, zero_gamma=True)
    bittrue.fit(q, batches(), methods=methods, epochs=1, progress=False)
    result = bittrue.verify(q, exported(q, tmp_path), [images()])
    assert result.ok and result.mismatches == 0


@pytest.mark.heavy
def test_two_ranks_agree_and_resume(tmp_path):
    job = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    script = Path(__file__).with_name("two_ranks.py")
    printed = output(python(*job, "--nproc-per-node", 2, script, tmp_path, PYTHONPATH=str(TESTS)))
    assert printed.split() == list(SETUPS)


@pytest.mark.heavy
def test_the_benchmark_runs():
    options = "timm/test_resnet --batch-size 2 --image-size 32 --steps 1 --methods cbp mindspore"
    printed = output(python(TESTS.parent / "benchmarks" / "methods.py", *options.split()))
    assert list(json.loads(printed)["timm/test_resnet"]) == ["float", "cbp", "mindspore"]
