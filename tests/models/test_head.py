import pytest
import torch
import torchvision
from torch import nn

from bittrue.errors import InputError
from bittrue.models.head import replace_head

EXAMPLE = torch.ones(1, 3, 32, 32)


class HeadFirst(nn.Module):
    """Declares its layers out of order, and has one that never runs."""

    def __init__(self):
        super().__init__()
        self.out, self.norm = nn.Linear(4, 4), nn.BatchNorm2d(3)
        self.hidden, self.unused = nn.Linear(3, 4), nn.Linear(4, 4)

    def forward(self, images):
        return self.out(self.hidden(self.norm(images).mean((2, 3)))).log_softmax(1)


def test_the_head_is_the_layer_that_runs_last():
    model = HeadFirst()
    assert replace_head(model, EXAMPLE, 7) is model.out
    assert model.training
    assert model.norm.num_batches_tracked == 0
    assert model(EXAMPLE).shape == (1, 7)


def test_a_convolution_as_head():
    model = torchvision.models.squeezenet1_1()
    assert replace_head(model, EXAMPLE, 7) is model.classifier[1]
    assert model(EXAMPLE).shape == (1, 7)


@pytest.mark.parametrize("ending", [[], [nn.Linear(3, 4), nn.BatchNorm1d(4)]])
def test_a_model_without_a_plain_head_is_refused(ending):
    with pytest.raises(InputError, match="Cannot give this model 7 outputs"):
        replace_head(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), *ending), EXAMPLE, 7)
