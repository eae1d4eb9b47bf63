import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    """Random weights must not depend on which tests ran before."""
    torch.manual_seed(0)
