"""The demo's model. It is plain PyTorch, and is loaded as a user's own file would be."""

from collections import OrderedDict

from torch import Tensor, nn


def block(width_in: int, width: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(width_in, width, 3, stride, padding=1, bias=False)
    return nn.Sequential(OrderedDict(conv=convolution, norm=nn.BatchNorm2d(width), relu=nn.ReLU()))


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = block(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


def digit_net() -> nn.Module:
    layers = OrderedDict(
        stem=block(3, 16),
        down1=block(16, 32, stride=2),
        down2=block(32, 64, stride=2),
        residual=Residual(64),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        head=nn.Linear(64, 10),
    )
    return nn.Sequential(layers)
