"""A classifier as one ONNX graph, which is checked against the model before it is handed out."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from covnet.data.phantom import draw_patient
from covnet.errors import CovnetError, listing
from covnet.inference.predictor import Predictor
from covnet.models import FusionNetwork

_TOLERANCE, _FEATURE_TOLERANCE = 1e-3, 0.05
_OPSET = 18
_MAX_BATCH = 2**16  # torch 2.7 needs an upper bound for the batch size.
_PROBE_SIDE = 224
_NO_PACKAGES = (
    'The ONNX packages are not installed. In covnet\'s folder, run: pip install ".[onnx]"'
)
_WITHOUT_ONNX = "To export the checkpoint and the model card alone, pass --skip_onnx."


class _Graph(nn.Module):
    """Gives the exporter a function of the slices, with the weights that it uses."""

    def __init__(self, owner: nn.Module, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.owner, self.function = owner, function

    def forward(self, slices: Tensor) -> Any:
        return self.function(slices)


def to_onnx(model: Predictor) -> bytes:
    """Return the graph from `slices`, (N, 1, S, S) in [0, 1], to `probabilities`, (N, classes).

    An attention head adds the output `attention`, (N,), whose softmax weighs a scan's slices.
    """
    if has_obstacles(model):
        raise refusal(obstacles(model))
    names = ["probabilities", *["attention"] * model.network.attends]

    def answer(slices: Tensor) -> tuple[Tensor, ...]:
        each = model.each(model.canvas(slices))
        return (model.mean_logits(each).softmax(1), each.attention.mean(1))[: len(names)]

    try:
        graph = _checked(_Graph(model, answer), _probes(model), names, _TOLERANCE)
    except _Failure as failure:
        spec = model.network.spec
        fusion = "" if model.network.is_concatenated else f" or the {spec.fusion} fusion"
        head = _reason(f"The {spec.head.kind} head{fusion}", str(failure))
        raise refusal(obstacles(model) or [head]) from failure
    graph.metadata_props.add(key="classes", value=json.dumps(model.classes))
    return bytes(graph.SerializeToString())


def has_obstacles(model: Predictor) -> bool:
    """Say whether it is plain, without trying, that a model cannot become a graph."""
    network = model.network
    return not _has_packages() or any(any(_plain_causes(network, key)) for key in network.branches)


def obstacles(model: Predictor) -> list[str]:
    """Return a sentence for everything that keeps any branch out of a graph."""
    network = model.network
    reasons = [] if _has_packages() else [_NO_PACKAGES]

    def block(key: str, slices: Tensor) -> tuple[Tensor]:
        branch = network.branches[key]
        return (branch.scaler(branch.selection(network.extract(slices, [key])[key])),)

    for key, branch in network.branches.items():
        if not (causes := list(_plain_causes(network, key))) and _has_packages():
            graph = _Graph(network, partial(block, key))
            try:
                _checked(graph, _probes(model), ["features"], _FEATURE_TOLERANCE)
            except _Failure as failure:
                causes = [str(failure)]
        reasons += [_reason(f"The branch {key!r} ({branch.name})", cause) for cause in causes]
    return reasons


def refusal(reasons: Sequence[str]) -> CovnetError:
    """Return the error for a model that has no graph."""
    return CovnetError(f"There is no graph for this model. {_WITHOUT_ONNX}{listing(reasons)}")


def _has_packages() -> bool:
    return all(map(find_spec, ("onnx", "onnxscript", "onnxruntime")))


def _probes(model: Predictor) -> Tensor:
    phantoms = (draw_patient(n, diseased=n > 0, slices=2, size=_PROBE_SIDE).slices for n in (0, 1))
    probes: Tensor = model.canvas(torch.from_numpy(np.concatenate(list(phantoms)))[:, None] / 255)
    return probes


def _reason(part: str, cause: str) -> str:
    return f"{part} cannot be exported to ONNX: {cause}."


def _plain_causes(network: FusionNetwork, key: str) -> Iterator[str]:
    spec = network.branches[key].spec
    sources = {name.partition("/")[0] for name in spec.masks.values()}
    if spec.columns:
        yield "it needs the columns of a table, and the graph takes only slices"
    if "given" in sources:
        yield "it needs masks that come with each scan, and the graph takes only slices"
    for classical in sorted(sources - {"unet", "given"}):
        yield f"its {classical} mask is computed outside torch. Train it with `mask: unet`"
    if "unet/field" in spec.masks.values():
        yield "the outline around the lungs is computed outside torch"
    if "unet" in sources and network.spec.unet_scout is None:
        yield "its U-Net's masks are cleaned outside torch. Train it again, with augmentation"


class _Failure(Exception):
    """Why a module did not become a faithful graph."""


def _checked(module: _Graph, probes: Tensor, names: list[str], tolerance: float) -> Any:
    """Export a module, and compare the results at other batch sizes than it was traced with."""
    import onnxruntime

    try:
        with torch.no_grad(), _quiet():
            # Left to itself, the exporter falls back on tracing, which freezes loops or crashes.
            shapes = ({0: torch.export.Dim("N", max=_MAX_BATCH)},)
            program = torch.onnx.export(
                torch.export.export(
                    module.eval(), (probes[:2],), dynamic_shapes=shapes, strict=False
                ),
                input_names=["slices"],
                output_names=names,
                dynamic_shapes=shapes,
                opset_version=_OPSET,
                dynamo=True,
                # Optimising takes minutes for texture, and onnxruntime does it anyway.
                optimize=False,
                verbose=False,
            )
            assert program is not None
            _avoid_double_matmul(program.model)
            graph = _without_notes(program.model_proto)
            options = onnxruntime.SessionOptions()
            options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
            session = onnxruntime.InferenceSession(
                graph.SerializeToString(), options, providers=["CPUExecutionProvider"]
            )
            runs = [session.run(None, {"slices": x.numpy()})[0] for x in probes.split([1, 3])]
            difference = np.abs(np.concatenate(runs) - module(probes)[0].numpy()).max()
    except Exception as error:  # torch, onnxscript and onnxruntime share no base class
        raise _Failure("it uses an operation that ONNX or onnxruntime lacks") from error
    if not difference <= tolerance:
        raise _Failure(f"onnxruntime's results differ from covnet's by {difference:.1g}")
    return graph


def _avoid_double_matmul(model: Any) -> None:
    """Write float64 products as `Einsum`.

    Before 1.26, onnxruntime fuses a `MatMul` with its neighbours into an operation that takes no
    float64, and then cannot load the graph.
    """
    from onnxscript import ir

    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if node.op_type == "MatMul" and node.outputs[0].dtype == ir.DataType.DOUBLE:
            left, right = (len(getattr(value, "shape", ())) for value in node.inputs)
            first, second = (
                ("j", "ij", "...ij")[min(left, 3) - 1],
                ("j", "jk", "...jk")[min(right, 3) - 1],
            )
            result = "..." * (max(left, right) > 2) + "i" * (left > 1) + "k" * (right > 1)
            node.op_type = "Einsum"
            node.attributes["equation"] = ir.AttrString("equation", f"{first},{second}->{result}")


def _without_notes(message: Any) -> Any:
    """Drop the exporter's stack traces at every depth, since they hold paths of this machine."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                _without_notes(inner)
    return message


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on its own workings through warnings, logs and prints."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
