"""AlexNet with batch norm, as in Kim and Jeong's CBP paper (arXiv 2110.02550)."""

from torch import Tensor, nn

from bittrue.models.weights import initialise

EPSILON = 1e-4


class AlexNetBN(nn.Module):
    def __init__(self, num_classes: int = 1000) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *_convolution(3, 64, 11, stride=4, padding=2),
            nn.MaxPool2d(3, 2),
            *_convolution(64, 192, 5, padding=2),
            nn.MaxPool2d(3, 2),
            *_convolution(192, 384, 3),
            *_convolution(384, 256, 3),
            *_convolution(256, 256, 3),
            nn.MaxPool2d(3, 2),
        )
        self.avgpool = nn.AdaptiveAvgPool2d(6)
        self.classifier = nn.Sequential(
            *_linear(256 * 6 * 6, 4096), *_linear(4096, 4096), nn.Linear(4096, num_classes)
        )
        initialise(self, "fan-out")

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.avgpool(self.features(images)).flatten(1))


def _convolution(
    inputs: int, outputs: int, kernel: int, stride: int = 1, padding: int = 1
) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False)
    return [convolution, nn.BatchNorm2d(outputs, EPSILON), nn.ReLU()]


def _linear(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs, EPSILON), nn.ReLU()]
