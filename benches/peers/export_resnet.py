"""Writes ResNet-18 as an ONNX graph: `export_resnet.py MODEL GRAPH SHAPE...`. PyTorch so stays out of the peers."""

import sys
import warnings

import torch
from torch_resnet import ResNet

model, graph, *shape = sys.argv[1:]
network, x = ResNet(model, "cpu").eval(), torch.zeros([int(size) for size in shape])
with warnings.catch_warnings(action="ignore"), torch.no_grad():
    # The first call folds the batch norms.
    network(x)
    torch.onnx.export(network, (x,), graph, input_names=["x"], dynamo=False)
