"""ResNet-18 in PyTorch as it is best served: channels last, batch norms folded, traced and frozen."""

import time
import warnings

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.nn.utils.fusion import fuse_conv_bn_weights


class ResNet(torch.nn.Module):
    def __init__(self, folder, device):
        super().__init__()
        self.weights, self.folded = load_file(f"{folder}/model.safetensors", device), {}

    def layer(self, x, conv, norm, stride=1):
        if conv not in self.folded:
            mean, var, scale, shift = (self.weights[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
            weight, bias = fuse_conv_bn_weights(self.weights[f"{conv}.weight"], None, mean, var, 1e-5, scale, shift)
            self.folded[conv] = weight.detach().contiguous(memory_format=torch.channels_last), bias.detach()
        weight, bias = self.folded[conv]
        return F.conv2d(x, weight, bias, stride, {1: 0, 3: 1, 7: 3}[int(weight.shape[-1])])

    def forward(self, x):
        x = F.max_pool2d(self.layer(x, "conv1", "bn1", 2).relu_(), 3, 2, 1)
        for name in (f"layer{stage}.{at}" for stage in range(1, 5) for at in range(2)):
            shrinks = f"{name}.downsample.0.weight" in self.weights
            y = self.layer(x, f"{name}.conv1", f"{name}.bn1", 1 + shrinks).relu_()
            if shrinks:
                x = self.layer(x, f"{name}.downsample.0", f"{name}.downsample.1", 2)
            x = self.layer(y, f"{name}.conv2", f"{name}.bn2").add_(x).relu_()
        return F.linear(x.mean((2, 3)), self.weights["fc.weight"], self.weights["fc.bias"])


def classify(images, model):
    """The faster of the eager model and the frozen one."""
    x, eager = images.permute(0, 3, 1, 2), ResNet(model, str(images.device)).eval()
    eager(x)
    with warnings.catch_warnings(action="ignore"):
        frozen = torch.jit.optimize_for_inference(torch.jit.trace(eager, x))

    def seconds(network):
        start = time.perf_counter()
        network(x).sum().item()
        return time.perf_counter() - start

    best = min((eager, frozen), key=lambda network: min(seconds(network) for _ in range(6)))
    return lambda: best(x)
