"""Small networks, and the few steps that most tests of the core share."""

import onnx
import onnxruntime as ort
import torch
import torch.nn.functional as F
from torch import nn

import bittrue


class Net(nn.Module):
    """A module from a function `forward(self, x)` and the parts that it uses."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def conv_bn(width_in, width, kernel=3, stride=1, groups=1):
    conv = nn.Conv2d(width_in, width, kernel, stride, kernel // 2, groups=groups, bias=False)
    norm = nn.BatchNorm2d(width)
    with torch.no_grad():
        norm.weight.normal_(0.8, 0.8)
        norm.bias.normal_(0, 0.3)
        norm.running_mean.normal_(0, 0.1)
        norm.running_var.uniform_(0.1, 0.5)
    return nn.Sequential(conv, norm)


class Residual(nn.Module):
    """Two residual blocks, a plain one and an inverted one, with a pool and a head."""

    def __init__(self, width=8, classes=5):
        super().__init__()
        self.stem = conv_bn(3, width)
        self.a, self.b = conv_bn(width, width), conv_bn(width, width)
        self.expand = conv_bn(width, 2 * width, 1)
        self.depthwise = conv_bn(2 * width, 2 * width, groups=2 * width)
        self.project = conv_bn(2 * width, width, 1)
        self.head = nn.Linear(width, classes)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.stem(x)), 3, 2, 1)
        y = self.b(F.relu(self.a(x), inplace=True))
        y += x
        x = F.relu(y)
        x = x + self.project(F.relu6(self.depthwise(F.relu6(self.expand(x)))))
        return self.head(x.mean((2, 3)))


def images(count=8, size=16, channels=3, seed=0):
    size = (size, size) if isinstance(size, int) else size
    return torch.randn(count, channels, *size, generator=torch.Generator().manual_seed(seed))


def calibrated(model, x=None, calibration="mse", **options):
    x = images() if x is None else x
    q = bittrue.prepare(model.eval(), x, **options)
    bittrue.calibrate(q, [x], calibration=calibration)
    return q


def train_steps(q, x=None, steps=2, optimizer=None):
    x = images() if x is None else x
    optimizer = optimizer or torch.optim.Adam(q.parameters(), 1e-3)
    q.train()
    for _ in range(steps):
        optimizer.zero_grad()
        logits = q(x).flatten(1)
        loss = F.cross_entropy(logits, torch.arange(len(x), device=x.device) % logits.shape[1])
        loss.backward()
        optimizer.step()
    q.eval()
    return loss


def run_file(path, x, optimize=True):
    """onnxruntime alone, with nothing of bittrue's in between."""
    options = ort.SessionOptions()
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {"images": x.cpu().contiguous().numpy()})[0])


def exported(q, folder, **options):
    return bittrue.export(q, folder / "model.onnx", **options)[0]


def constants(path):
    graph = onnx.load(path).graph
    return {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
