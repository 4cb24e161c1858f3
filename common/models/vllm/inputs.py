"""The arguments of a vLLM model's `embed_multimodal`, as the named tensors of a piece."""

from typing import Any

import torch

from common.device.compute import Compute
from common.device.copies import upload
from common.identity import Features
from common.models.features import named_features, read_named

_ON_CPU, _ON_DEVICE = "cpu", "device"


def pack(item: Any) -> Features:
    """A tensor's name is its place, its argument, and its index if that is a list: `device/pixel_values/0`."""
    tensors: dict[str, torch.Tensor] = {}
    for argument, element in item.items():
        name = f"{_ON_CPU if element.field.keep_on_cpu else _ON_DEVICE}/{argument}"
        batch = element.field.reduce_data([element])
        if isinstance(batch, list):
            tensors |= {f"{name}/{index}": torch.as_tensor(each) for index, each in enumerate(batch)}
        else:
            tensors[name] = torch.as_tensor(batch)
    return named_features(tensors)


def unpack(features: Features, compute: Compute) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    lists: dict[str, dict[int, torch.Tensor]] = {}
    tensors = read_named(features)
    if not tensors or not all(name.startswith((f"{_ON_CPU}/", f"{_ON_DEVICE}/")) for name in tensors):
        raise ValueError("the piece is not from vLLM's processor; give routers and nodes the same --family")
    for name, tensor in tensors.items():
        place, argument, *index = name.split("/")
        tensor = tensor.to(compute.dtype) if tensor.is_floating_point() else tensor
        tensor = upload(tensor, compute.device) if place == _ON_DEVICE else tensor
        if index:
            lists.setdefault(argument, {})[int(index[0])] = tensor
        else:
            arguments[argument] = tensor
    return arguments | {argument: [parts[index] for index in sorted(parts)] for argument, parts in lists.items()}
