"""What a caller sees of an ONNX model: its names, a table's features and labels, and metadata."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl._helpers.extras import need
from jaxrl._version import __version__
from jaxrl.data import stored_spaces
from jaxrl.spaces import Candidates, own_features
from jaxrl.types import Discrete, Features, Spec

_FORMAT = 1
# All inner values start with this, which leaves every other name free.
_INNER = "jaxrl:"
_ML = "ai.onnx.ml"


def with_names(model: Any, inputs: Sequence[str], outputs: Sequence[str]) -> Any:
    """The model with these names for its inputs and outputs, in their order."""
    onnx = _onnx()
    model = onnx.compose.add_prefix(model, _INNER)
    graph, first = model.graph, []
    for value, name in zip(graph.input, inputs, strict=True):
        first.append(onnx.helper.make_node("Identity", [name], [value.name]))
        value.name = name
    for value, name in zip(graph.output, outputs, strict=True):
        graph.node.append(onnx.helper.make_node("Identity", [value.name], [name]))
        value.name = name
    _prepend(graph, first)
    # Without the hints of inner shapes, the runtime works them out, and gets them right.
    del graph.value_info[:]
    read = {name for node in graph.node for name in node.input}
    for i in reversed(range(len(graph.initializer))):
        if graph.initializer[i].name not in read and not _has_inner_graphs(graph):
            del graph.initializer[i]
    return model


def with_labels(model: Any, spec: Spec) -> Any:
    """Adds a table's features by name, its action's label, and the spaces as metadata."""
    onnx = _onnx()
    if isinstance(spec.observation, Features) and spec.num_agents is None:
        _take_features(model, spec)
    if isinstance(spec.action, Discrete) and spec.action.names:
        _give_labels(model.graph, spec.action, spec.agent_shape)
    model.producer_name, model.producer_version = "jaxrl", __version__
    spaces = json.dumps(stored_spaces.describe(spec), ensure_ascii=False)
    onnx.helper.set_model_props(model, {"jaxrl_format": str(_FORMAT), "spaces": spaces})
    return model


def _take_features(model: Any, spec: Spec) -> None:
    """Puts an input for each feature in the place of `observation`. A category is text."""
    onnx, graph = _onnx(), model.graph
    node, kinds = onnx.helper.make_node, onnx.TensorProto
    others = [value for value in graph.input if value.name != "observation"]
    taken = {"observation", "action_label", "", *(x.name for x in (*others, *graph.output))}
    space, each = own_features(spec.observation, spec.action), list[tuple[str, Any, list[int]]]()
    for feature in space.names:
        is_ours = feature.startswith((_INNER, "observation/", "candidates/")) or feature in taken
        each.append(("observation/" * is_ours + feature, space.categories.get(feature), []))
    if isinstance(offered := spec.action, Candidates):
        names, labelled = offered.features.names, offered.features.categories
        each += [(f"candidates/{name}", labelled.get(name), [offered.n]) for name in names]

    inputs, nodes, columns, axis = [], [], [], _constant(graph, "axis", np.array([1]))
    for i, (name, labels, shape) in enumerate(each):
        number = name
        if labels:
            number, places = f"{_INNER}code {i}", np.arange(len(labels), dtype=float).tolist()
            table = {"keys_strings": labels, "values_floats": places, "default_float": math.nan}
            nodes.append(node("LabelEncoder", [name], [number], domain=_ML, **table))
        kind = kinds.STRING if labels else kinds.FLOAT
        inputs.append(onnx.helper.make_tensor_value_info(name, kind, ["batch", *shape]))
        columns.append(number if shape else f"{_INNER}column {i}")
        nodes += [] if shape else [node("Unsqueeze", [number, axis], columns[-1:])]
    _prepend(graph, [*nodes, node("Concat", columns, ["observation"], axis=1)])
    del graph.input[:]
    graph.input.extend([*inputs, *others])
    if any(labels for _, labels, _ in each):
        model.opset_import.append(onnx.helper.make_opsetid(_ML, 2))


def _give_labels(graph: Any, space: Discrete, agents: tuple[int, ...]) -> None:
    onnx, index = _onnx(), f"{_INNER}index"
    start = _constant(graph, "start", np.array(space.start, np.int32))
    labels = _constant(graph, "labels", np.array(space.names, object))
    graph.node.append(onnx.helper.make_node("Sub", ["action", start], [index]))
    graph.node.append(onnx.helper.make_node("Gather", [labels, index], ["action_label"]))
    kind, shape = onnx.TensorProto.STRING, ["batch", *agents]
    graph.output.append(onnx.helper.make_tensor_value_info("action_label", kind, shape))


def _constant(graph: Any, name: str, value: Any) -> str:
    graph.initializer.append(_onnx().numpy_helper.from_array(value, f"{_INNER}the {name}"))
    return str(graph.initializer[-1].name)


def _prepend(graph: Any, nodes: list[Any]) -> None:
    nodes = [*nodes, *graph.node]
    del graph.node[:]
    graph.node.extend(nodes)


def _has_inner_graphs(graph: Any) -> bool:
    """Whether a loop or a branch may read constants that no node lists."""
    return any(own.HasField("g") for node in graph.node for own in node.attribute)


def _onnx() -> Any:
    return need("onnx", "ONNX files", "onnx")
