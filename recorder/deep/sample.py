"""One step, measured layer by layer.

As with phases, every moment belongs to one owner, and a stamp is taken when the owner changes.
In the forward pass the owner is the innermost module being called. In the backward pass it is the
module whose forward made the autograd node being run: nodes are numbered as they are made, so the
number tells. Hooks on nodes only look on, while a module's backward hooks would rewrite the graph
and forbid in-place operations.
"""

import functools
import gc
import time
import weakref
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

import torch

from traceml.recorder.cuda.device import Device
from traceml.recorder.deep.layers import Layer, owned_parameters, size_bytes, tensors_in
from traceml.recorder.hooks.wrapping import hide_from_compiler

# Bounds the memory and the device events of one sample.
MAX_STAMPS = 50_000

Pass = Literal["forward", "no_grad", "backward"]
Owner = tuple[Layer, Pass]
Row = tuple[int, str, str, int | None, int | None, int, int, int, int]

next_node_number = torch._C._autograd._get_sequence_nr
_backward_id = torch._C._current_graph_task_id  # -1 outside a backward pass


def in_backward() -> bool:
    return bool(_backward_id() != -1)


@hide_from_compiler
class _HostClock:
    """Stands still while garbage is collected, which is no fault of the layer that is running."""

    def __init__(self) -> None:
        self._paused_ns = self._since_ns = 0

    def now_ns(self) -> int:
        return time.perf_counter_ns() - self._paused_ns

    def __call__(self, phase: str, info: Any) -> None:
        now_ns = time.perf_counter_ns()
        if phase == "stop" and self._since_ns:
            self._paused_ns += now_ns - self._since_ns
        self._since_ns = now_ns


@dataclass
class _Call:
    owner: Owner
    # What its children returned, so that an output that is handed up counts once.
    handed_up: dict[int, weakref.ref[Any]] = field(default_factory=dict)


class Sample:
    """`guarded` wraps a hook so that it cannot raise into the job or be compiled."""

    def __init__(
        self,
        device: Device,
        layers: Callable[[], Iterable[Layer]],
        guarded: Callable[[Callable[..., None]], Callable[..., None]],
    ) -> None:
        self.owner: Owner | None = None
        self.overflowed = False
        self.sees_backward = True
        self._device = device
        self._on_device = False
        self._clock = _HostClock()
        self._layers = layers
        self._guarded = guarded
        self._open = True
        self._failed = False
        self._owners: list[Owner | None] = []
        self._stamps: list[Any] = []
        self._calls: list[_Call] = []
        self._resume: Owner | None = None
        # Of the outermost open call: who made the nodes from each number on, and which were seen.
        self._numbers: list[int] = []
        self._makers: list[Layer] = []
        self._walked: set[int] = set()
        self._hooked: set[int] = set()
        self._node_hooks: dict[Layer | None, Callable[..., None]] = {}
        self._handles: list[Any] = []
        self._backwards: list[int] = []
        self._live_outputs: Counter[Owner] = Counter()
        self._output_bytes: Counter[Owner] = Counter()
        self._gradient_bytes: Counter[Layer] = Counter()

    @property
    def empty(self) -> bool:
        return not self._owners

    @property
    def broken(self) -> bool:
        """Whether a backward pass raised, and left its last layer with all the time since."""
        return self._failed or bool(self._backwards)

    def enter(self, layer: Layer, inputs: Any) -> None:
        if not self._calls:
            self._numbers, self._makers, self._walked, self._hooked = [], [], set(), set()
            self._resume = self.owner if in_backward() else None
            if in_backward():
                # Activation checkpointing recomputes on autograd's thread, which numbers nodes on
                # its own: the walk must not stray from here into the first graph.
                self._walked = {node._sequence_nr() for node in _nodes(tensors_in(inputs))}
                self._hooked = set(self._walked)
                kind: Pass = "backward"
            else:
                self._failed |= bool(self._backwards)
                kind = "forward" if torch.is_grad_enabled() else "no_grad"
        else:
            kind = self._calls[-1].owner[1]
        self._calls.append(_Call((layer, kind)))
        self._numbers.append(next_node_number())
        self._makers.append(layer)
        self._switch((layer, kind))

    def leave(self, output: Any) -> None:
        if not self._calls:
            return
        self._switch(None)  # the bookkeeping below is ours, and no layer's
        call = self._calls.pop()
        tensors = {id(tensor): tensor for tensor in tensors_in(output)}
        if call.owner[1] != "backward":
            for key, tensor in tensors.items():
                if key not in call.handed_up or call.handed_up[key]() is not tensor:
                    self._live_outputs[call.owner] += size_bytes(tensor)
        if self.sees_backward and not self.overflowed:
            self._hook_nodes(tensors.values())
        if self._calls:
            parent = self._calls[-1]
            parent.handed_up.update({key: weakref.ref(tensor) for key, tensor in tensors.items()})
            self._numbers.append(next_node_number())
            self._makers.append(parent.owner[0])
            self._switch(parent.owner)
        else:
            self._switch(self._resume)

    def leave_backward_alone(self) -> None:
        """Take our hooks off the graph."""
        self.sees_backward = False
        self._unhook()

    def abandon(self) -> None:
        self._open = False
        self._unhook()
        if self._clock in gc.callbacks:
            gc.callbacks.remove(self._clock)
        if self._on_device and self._stamps:
            self._device.later(self._stamps, None)
        self._owners, self._stamps, self._node_hooks = [], [], {}

    def _unhook(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def finish(
        self, step: int, optimizers: Iterable[Any], done: Callable[[list[Row]], None]
    ) -> None:
        """Call `done` with the step's rows: at once, or when the device has run the step."""
        self._weigh()
        sizes = {layer: [0, 0] for layer in self._layers()}
        states = [optimizer.state for optimizer in optimizers]
        for layer, parameter in owned_parameters(sizes):
            sizes[layer][0] += size_bytes(parameter)
            for state in states:
                sizes[layer][1] += sum(map(size_bytes, tensors_in(state.get(parameter))))
        owners, stamps = self._owners, self._stamps
        is_timed = not self.overflowed and None not in stamps
        if is_timed:
            self._stamps = []
        self.abandon()

        def report(gaps_us: Sequence[float] | None) -> None:
            done(self._rows(step, sizes, owners, gaps_us))

        if not is_timed:
            report(None)
        elif self._on_device:
            self._device.later(stamps, report)
        else:
            report([(end - start) / 1000 for start, end in pairwise(stamps)])

    def _rows(
        self,
        step: int,
        sizes: dict[Layer, list[int]],
        owners: list[Owner | None],
        gaps_us: Sequence[float] | None,
    ) -> list[Row]:
        ran = set(owners)
        times_us: dict[Owner | None, float] = {}
        for owner, gap_us in zip(owners, gaps_us or (), strict=False):
            times_us[owner] = times_us.get(owner, 0.0) + gap_us
        rows: list[Row] = []
        for layer, (parameter_bytes, optimizer_bytes) in sizes.items():
            # A model that also ran without gradients was being validated; a teacher only runs so.
            forward: Owner = (layer, "forward" if (layer, "forward") in ran else "no_grad")
            if forward in ran or parameter_bytes:
                forward_us, backward_us = (
                    round(times_us.get(owner, 0)) if is_seen and gaps_us is not None else None
                    for owner, is_seen in (
                        (forward, True),
                        ((layer, "backward"), self.sees_backward),
                    )
                )
                rows.append(
                    (
                        step,
                        layer.name,
                        layer.kind,
                        forward_us,
                        backward_us,
                        parameter_bytes,
                        self._output_bytes[forward],
                        self._gradient_bytes[layer],
                        optimizer_bytes,
                    )
                )
        return rows

    def _switch(self, owner: Owner | None) -> None:
        if owner == self.owner or not self._open:
            return
        self.owner = owner
        if not self._stamps:
            self._on_device = self._device.timing
            gc.callbacks.append(self._clock)
        if len(self._stamps) < MAX_STAMPS:
            self._owners.append(owner)
            self._stamps.append(self._device.stamp() if self._on_device else self._clock.now_ns())
        else:
            self.overflowed = True

    def _hook_nodes(self, outputs: Iterable[Any]) -> None:
        """Autograd runs nodes from the highest number down, so a layer's run of nodes is entered
        at an output or along an edge from a later run. Only those nodes need a hook."""
        numbers, walked, hooked = self._numbers, self._walked, self._hooked
        first, end = numbers[0], next_node_number()
        # Each node with its number, and the start of the run that it was reached from.
        todo = [(node, node._sequence_nr(), end) for node in _nodes(outputs)]
        while todo:
            node, number, reached_from = todo.pop()
            if not first <= number < end:
                continue
            run = bisect_right(numbers, number) - 1
            if number < reached_from and number not in hooked:
                hooked.add(number)
                self._handles.append(node.register_prehook(self._node_hook(self._makers[run])))
            if number in walked:
                continue
            walked.add(number)
            for source, _ in node.next_functions:
                if source is not None:
                    source_number = source._sequence_nr()
                    if source_number < first:  # what runs next may be outside the model
                        self._handles.append(node.register_hook(self._node_hook(None)))
                    elif source_number < end:  # a parameter's node has the highest number of all
                        todo.append((source, source_number, numbers[run]))

    def _node_hook(self, layer: Layer | None) -> Callable[..., None]:
        if layer not in self._node_hooks:
            owner: Owner | None = None if layer is None else (layer, "backward")
            self._node_hooks[layer] = self._guarded(functools.partial(self._on_node, owner))
        return self._node_hooks[layer]

    def _on_node(self, owner: Owner | None, *gradients: Any) -> None:
        if not self._open:
            return
        if _backward_id() not in self._backwards:
            self._backwards.append(_backward_id())
            engine = torch.autograd.Variable._execution_engine
            engine.queue_callback(self._guarded(self._after_backward))
        self._switch(owner)

    def _after_backward(self) -> None:
        self._switch(None)
        del self._backwards[-1:]
        if self._open and not self._backwards:  # reentrant checkpoints nest a pass in a pass
            self._weigh()

    def _weigh(self) -> None:
        """After a backward pass the outputs are freed, and the gradients are not yet."""
        self._output_bytes |= self._live_outputs
        self._live_outputs.clear()
        gradients: Counter[Layer] = Counter()
        for layer, parameter in owned_parameters(self._layers()):
            if parameter.is_leaf and parameter.grad is not None:
                gradients[layer] += size_bytes(parameter.grad)
        self._gradient_bytes |= gradients


def _nodes(tensors: Iterable[Any]) -> list[Any]:
    # Asking a view for its node can rebuild that node, which would reorder the backward pass.
    nodes = ((tensor._base if tensor._is_view() else tensor).grad_fn for tensor in tensors)
    return [node for node in nodes if node is not None]
