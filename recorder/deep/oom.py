"""Names the layer in which an exception, above all an out-of-memory error, was raised."""

from traceback import walk_tb

from traceml.recorder.deep.layers import name_layers, unwrap
from traceml.recorder.deep.sampler import Deep


def layer_of(error: BaseException, deep: Deep | None) -> str | None:
    """The traceback shows a forward pass, at no cost to any step. A backward takes deep mode."""
    modules = []
    node = None
    in_backward = False
    for frame, _ in walk_tb(error.__traceback__):
        code = frame.f_code
        in_backward |= code.co_name == "_engine_run_backward"
        # Only torch's own frames: reading the locals of the job's would keep its tensors alive.
        if code.co_qualname == "Module._wrapped_call_impl":
            modules.append(frame.f_locals["self"])
        elif code.co_qualname.startswith("BackwardCFunction.apply"):
            node = frame.f_locals["self"]
    if deep is not None:
        watched = [name for module in modules if (name := deep.name_of(module))]
        if watched:
            return watched[-1]
        if in_backward:
            return deep.name_in_backward(node)
    if not modules or in_backward:  # a recomputed block does not know its place in the model
        return None
    layers = name_layers([unwrap(modules[0])])
    return next((layers[id(m)].name for m in reversed(modules) if id(m) in layers), None)
