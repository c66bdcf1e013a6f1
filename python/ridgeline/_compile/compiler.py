"""The back end's entry point, and the ways in which a graph can run."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

from ridgeline._compile import costs, derived, freezing, inductor, kernels, older_releases, passes
from ridgeline._compile.aliasing import OverlapCheck
from ridgeline._compile.concurrency import linear_side_by_side, run_siblings_together
from ridgeline._compile.constants import note_symbols
from ridgeline._compile.nodes import aten, is_static, is_tensor, rewrite, tensors_of, value_of
from ridgeline._compile.profiling import leftovers_of, note_origins, run_timed
from ridgeline._compile.replay import Replayer
from ridgeline._compile.replay_policy import why_never_replayed
from ridgeline._compile.report import in_progress
from ridgeline._compile.safeguards import why_unsafe
from ridgeline._compile.views import base_of
from ridgeline._compile.webgpu import placement

_NEEDS_GRADIENTS = "the graph needs gradients; call the model under torch.no_grad() if it should not"
_OVERLAPS = "an input that the graph writes overlaps another"


@dataclass(frozen=True)
class Options:
    freeze: bool = False
    cuda_graphs: bool = True
    inductor: bool = True
    channels_last: bool = False
    fp8_attention: bool = False
    device: str | None = None


def _checked(options: Mapping[str, Any]) -> Options:
    names = [each.name for each in fields(Options)]
    for name, value in options.items():
        if name not in names:
            raise ValueError(f"ridgeline: there is no option {name!r}; choose from {', '.join(names)}")
        if name == "device":
            if value not in (None, "webgpu"):
                raise ValueError(f"ridgeline: option device is {value!r}, but must be 'webgpu' or None")
        elif not isinstance(value, bool):
            raise TypeError(f"ridgeline: option {name} is {value!r}, but must be True or False")
    return Options(**options)


def compile_graph(
    module: Any,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`torch.compile` calls this for each graph. `mode` is meant for Inductor, and is ignored."""
    settings = _checked(options or {})
    if settings.device == "webgpu":
        placement.check_device()
    older_releases.correct(module)
    traced = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    route = _with_gradients if _needs_gradients(module.graph, traced) else _for_inference
    try:
        compiled, writes = route(module, example_inputs, settings)
    except Exception as error:
        return WholeGraph(module.forward, inductor.failure("the graph could not be compiled", error))
    unchanged = WholeGraph(module.forward, _OVERLAPS)
    # AOTAutograd merges the inputs that overlap in the call that it traces.
    if any(writes) and len(writes) != len(traced):
        return unchanged
    if not any(writes):
        return compiled
    overlaps = OverlapCheck(traced, {index for index, written in enumerate(writes) if written})
    return lambda *inputs: (unchanged if overlaps(inputs) else compiled)(*inputs)


compile_graph.reset = derived.forget_all  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it.


def _needs_gradients(graph: Any, inputs: Sequence[Any]) -> bool:
    given = set(map(id, inputs))
    values = torch.utils._pytree.tree_leaves([node.meta.get("example_value") for node in graph.nodes])
    return any(
        torch.is_tensor(value) and value.grad_fn is not None and id(value) not in given for value in values
    )


def _written_inputs() -> list[bool]:
    """Returns whether each input is written, for the graph that AOTAutograd has just traced."""
    return [given.mutates_data for given in TracingContext.get().fw_metadata.input_info]


def _with_gradients(
    module: Any, inputs: Sequence[Any], options: Options
) -> tuple[Callable[..., Any], list[bool]]:
    """This back end does not use our kernels in a graph that needs gradients, so Inductor gets all of it."""
    if options.inductor:
        try:
            # A hit in AOTAutograd's cache would not say which inputs are written.
            with torch._functorch.config.patch(
                enable_autograd_cache=False, enable_remote_autograd_cache=False
            ):
                compiled = inductor.compiled(module, inputs)
            return WholeGraph(compiled, _NEEDS_GRADIENTS, fused=True), _written_inputs()
        except Exception as error:
            inductor.failure("Inductor could not compile the graph", error)
    return WholeGraph(module.forward, _NEEDS_GRADIENTS), []


def _for_inference(
    module: Any, inputs: Sequence[Any], options: Options
) -> tuple[Callable[..., Any], list[bool]]:
    graphs: list[InferenceGraph] = []

    def keep(functional: Any, traced: Sequence[Any]) -> Callable[..., Any]:
        note_symbols(functional.graph, traced)
        note_origins(functional.graph, module.graph)
        graphs.append(InferenceGraph(functional, TracingContext.get().fw_metadata.static_input_indices))
        return graphs[-1]

    def refuse(*_: Any) -> None:
        raise NotImplementedError(_NEEDS_GRADIENTS)

    trace = aot_autograd(fw_compiler=refuse, inference_compiler=keep, keep_inference_input_mutations=True)
    # Otherwise the trace would drop a random tensor that nothing reads, and so change all later random
    # numbers.
    with torch._inductor.config.patch(fallback_random=True):
        compiled, writes = trace(module, inputs), _written_inputs()
    # PyTorch does not count the writes to a tensor inside a subclass, such as a DTensor.
    is_plain = all(
        type(given) in (torch.Tensor, torch.nn.Parameter) for given in inputs if torch.is_tensor(given)
    )
    # This waits until the trace is done, since Inductor traces too, and AOTAutograd keeps one trace's state
    # at a time.
    with torch.no_grad(), torch._C._DisableAutocast():
        graphs[0].compile(options, options.freeze and is_plain)
    return compiled, writes


class WholeGraph:
    """A graph that calls none of our kernels, and runs entirely in eager PyTorch or in Inductor."""

    def __init__(self, run: Callable[..., Any], reason: str, fused: bool = False) -> None:
        self._run, self._reason, self._fused = run, reason, fused

    def __call__(self, *inputs: Any) -> Any:
        if (report := in_progress()) is None:
            return self._run(*inputs)
        on_gpu = any(torch.is_tensor(given) and given.is_cuda for given in inputs)
        report.add_graph(self._reason if on_gpu else "", "" if self._fused else self._reason)
        return run_timed(self._run, inputs, report, (), self._fused, self._reason)


class InferenceGraph:
    """A functional graph, rewritten to call our kernels. AOTAutograd calls it with its inputs in a list."""

    _boxed_call = True

    def __init__(self, module: Any, weights: Collection[int]) -> None:
        """`weights` indexes the inputs that are parameters, buffers, or marked by `mark_static_address`."""
        self._module, self._weights = module, set(weights)
        self._derived: derived.DerivedWeights | None = None
        self._replayer: Replayer | None = None
        self._placed: placement.PlacedGraph | None = None
        self._not_replayed = self._not_fused = ""

    def compile(self, options: Options, freeze: bool) -> None:
        module = inductor.copy_of(self._module)
        del self._module
        graph = module.graph
        inputs = list(graph.find_nodes(op="placeholder"))
        written = {
            base_of(node.args[0]) for node in graph.find_nodes(op="call_function", target=aten.copy_.default)
        }
        weights = {inputs[index] for index in self._weights if is_tensor(inputs[index])}
        if options.device == "webgpu":
            passes.lower(graph)
            passes.lower_remaining_layers(graph)
            self._placed = placement.PlacedGraph(module, weights - written, freeze)
            return
        frozen = [
            node for node in weights - written if is_static((*value_of(node).shape, *value_of(node).stride()))
        ]
        freezing.mark_frozen(graph, frozen if freeze else [])
        passes.lower(graph, channels_last=options.channels_last)
        if options.fp8_attention:
            passes.quantize_long_attention(graph)
        if freeze:
            self._derived = derived.DerivedWeights(graph)
            weights.update(list(graph.find_nodes(op="placeholder"))[len(inputs) :])

        on_gpu = any(tensor.is_cuda for node in inputs for tensor in tensors_of(node))
        if on_gpu:
            self._not_replayed = (
                why_never_replayed(graph, weights) if options.cuda_graphs else "cuda_graphs is off"
            )
        replays = on_gpu and not self._not_replayed
        alone = inductor.copy_of(module)
        passes.lower_without_inductor(alone.graph)
        costs.update_values(alone.graph)
        self._not_fused = why_unsafe(graph) if options.inductor else "the option inductor is off"
        self._fused = not self._not_fused and costs.is_worth_fusing(alone.graph)
        if self._fused:
            try:
                self._run = self._finished(module, replays, fused=True)
            except Exception as error:
                self._not_fused, self._fused = (
                    inductor.failure("Inductor could not compile the graph", error),
                    False,
                )
        if not self._fused:
            self._run = self._finished(alone, replays, fused=False)
        if replays:
            positions = {
                index for index, node in enumerate(graph.find_nodes(op="placeholder")) if node in weights
            }
            self._replayer = Replayer((module if self._fused else alone).graph, positions, self._run)

    def _finished(self, module: Any, replays: bool, fused: bool) -> Callable[..., Any]:
        if fused:
            passes.join_in_place(module.graph)
            costs.update_values(module.graph)
        if replays:
            rewrite(module.graph, run_siblings_together)
        self._leftovers = leftovers_of(module.graph)
        if fused:
            return inductor.compiled_around_kernels(module)
        for node in module.graph.nodes:
            # These nodes make several calls, which the report should time as one operator.
            if node.kwargs.get("masked_rows_are_nan") or node.target is linear_side_by_side:
                kernels.call_as_operator(node)
        module.recompile()
        run: Callable[..., Any] = module.forward
        return run

    def __call__(self, inputs: list[Any]) -> Any:
        if self._placed is not None:
            report = in_progress()
            return self._placed.run(*inputs) if report is None else self._placed.run_timed(inputs, report)
        if self._derived is not None:
            inputs = [*inputs, *self._derived(inputs)]
        if (report := in_progress()) is None:
            return self._run(*inputs) if self._replayer is None else self._replayer(inputs)
        report.add_graph(
            self._replayer.why_not_replayed(inputs) if self._replayer else self._not_replayed, self._not_fused
        )
        return run_timed(self._run, inputs, report, self._leftovers, self._fused)
