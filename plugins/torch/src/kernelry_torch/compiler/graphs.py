"""A compiled graph: its inputs brought to the device, and its outputs and changes taken back."""

import contextlib
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node

from kernelry_torch.aten.table import aten
from kernelry_torch.compiler.steps import (
    DEVICE,
    Step,
    all_evaluated,
    evaluated,
    home_of,
    is_view,
    make_steps_of_lone_views,
    needs,
    root_of,
)
from kernelry_torch.compiler.stretches import Body
from kernelry_torch.compiler.uploads import Upload, uploaded
from kernelry_torch.device.generators import drawing_from
from kernelry_torch.device.memory import read

_BY_POSITION = (aten.as_strided.default, aten.as_strided_scatter.default)
_internals: Any = torch._C


class CompiledGraph:
    """What AOTAutograd calls for a forward or a backward graph.

    Args:
        returned: How many of the outputs are the program's. The rest are saved for the backward
            graph, and stay on the device.
        weights: The places of the inputs that are parameters or buffers.
    """

    def __init__(
        self, module: torch.fx.GraphModule, returned: int | None, weights: Collection[int]
    ) -> None:
        self._boxed_call = True  # On the instance, from where wrappers copy it.
        nodes: list[Any] = list(module.graph.nodes)
        self._inputs = [node for node in nodes if node.op == "placeholder"]
        self._weights = {node for at, node in enumerate(self._inputs) if at in weights}
        self._changes = [node for node in nodes if _changes_an_input(node)]
        for node in self._changes:
            node.replace_all_uses_with(node.args[0])
        outputs = list(nodes[-1].args[0])
        self._returned, self._saved = outputs[:returned], outputs[len(outputs[:returned]) :]
        make_steps_of_lone_views(outputs)
        changes = set(self._changes)
        steps = [Step(node, module) for node in nodes if _is_step(node) and node not in changes]
        self._draws_on_host = any(step.draws_on_host for step in steps)
        self._addressed = {root_of(node.args[0]) for node in nodes if node.target in _BY_POSITION}
        written = [node.args[1:] for node in self._changes]
        self._body = Body(steps, needs((outputs, written)), self._addressed)
        used = {*needs(written), *(node for step in steps for node in step.needs)}
        self._used = [node for node in self._inputs if node in used and not _is_ours(node)]
        self._homes = {node: home for node in needs(self._returned) if (home := home_of(node))}
        self._latest: dict[Node, Upload | None] = {}

    def __call__(self, arguments: list[Any]) -> list[Any]:
        given = dict(zip(self._inputs, arguments, strict=True))
        arguments.clear()
        values = given.copy()
        with _internals._DisableAutocast(), _internals.DisableTorchFunction():
            for node in self._used:
                x = values[node]
                if isinstance(x, torch.Tensor) and x.device != DEVICE:
                    values[node] = self._on_device(node, x)
            host = self._draws_on_host
            with drawing_from(torch.default_generator) if host else contextlib.nullcontext():
                self._body.run(values)
            written = [evaluated(node.args[1:], values) for node in self._changes]
            for node, new in zip(self._changes, written, strict=True):
                self._change(node, given[node.args[0]], new)
            values |= given
            saved = all_evaluated(self._saved, values)
            values.update({node: values[node].to(home) for node, home in self._homes.items()})
            return [*all_evaluated(self._returned, values), *saved]

    def _on_device(self, node: Node, tensor: torch.Tensor) -> torch.Tensor:
        if node not in self._addressed:
            return self._upload(node, tensor.cpu()).tensor
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        whole = self._upload(node, tensor.as_strided((count,), (1,), 0).cpu()).tensor
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _upload(self, node: Node, tensor: torch.Tensor, known: Any = None) -> Upload:
        """Only a weight's copy outlasts the next call, or a data set would fill the device."""
        lasting = node in self._weights or isinstance(tensor, torch.nn.Parameter)
        upload = uploaded(tensor, lasting=lasting, value=known)
        self._latest[node] = None if lasting else upload
        return upload

    def _change(self, node: Any, target: torch.Tensor, new: tuple[Any, ...]) -> None:
        if node.target is not aten.copy_.default:
            node.target(target, *(x.to(target.device) if torch.is_tensor(x) else x for x in new))
            return
        target.copy_(new[0])
        if target.is_cpu and (target.shape, target.dtype) == (new[0].shape, new[0].dtype):
            self._upload(node.args[0], target, read(new[0]))


def _changes_an_input(node: Any) -> bool:
    schema = getattr(node.target, "_schema", None)
    is_mutable = schema is not None and schema.is_mutable
    return is_mutable and getattr(node.args[0], "op", None) == "placeholder"


def _is_ours(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor) and not home_of(node)


def _is_step(node: Node) -> bool:
    # The assertion would compare devices, and the guards have checked the rest.
    skipped = operator.getitem, aten._assert_tensor_metadata.default
    is_call = node.op == "call_function" and node.target not in skipped and not is_view(node)
    return is_call or node.op == "get_attr"
