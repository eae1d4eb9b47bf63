import pytest

NETWORKS = """
import torch
from torch import nn

def tiny(classes=4):
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d(1), nn.Flatten(),
        nn.Linear(8, classes),
    )

def loads_its_own():
    model = tiny()
    model.load_state_dict(torch.load(__file__ + ".pth"))
    return model

def seeds_itself():
    torch.manual_seed(1)
    return tiny()

def probes_itself():
    model = tiny()
    model(torch.randn(2, 3, 8, 8))
    return model

def fails():
    raise KeyError("width")

def not_a_model():
    return 3
"""


@pytest.fixture
def networks(tmp_path) -> str:
    """A user's file of models."""
    (tmp_path / "networks.py").write_text(NETWORKS)
    return str(tmp_path / "networks.py")
