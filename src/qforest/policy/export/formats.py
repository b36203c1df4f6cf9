"""Render a policy's arrays into each format's template. User-supplied names enter code only as quoted literals."""

import dataclasses
import functools
import inspect
import itertools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import jinja2
import numpy as np
from numpy.typing import ArrayLike, NDArray

import qforest
from qforest._core.arrays import Arrays, Floats
from qforest._core.exceptions import QForestError, make_missing_extra_error
from qforest._core.storage import encode_header
from qforest.policy import Policy
from qforest.policy.export.packing import pack_policy
from qforest.policy.forms.autoregressive import encode_level, get_stage_sizes
from qforest.spaces.actions import DiscreteActionSpace
from qforest.spaces.columns import MAX_COLUMN_VALUE
from qforest.spaces.mask_columns import get_mask_column_names

NO_ACTION = -(2**31)  # what C and ONNX exports return for invalid input
MAX_SOURCE_PARAMETERS = 10_000_000  # gcc takes about 3 seconds and 270 MB for each million
MAX_ONNX_PARAMETERS = 200_000_000  # a protocol buffer is limited to 2 GB

_NUMBERS_PER_LINE = 8


class _ElementType(NamedTuple):
    c_type: str
    array_typecode: str  # of Python's `array` module
    number_format: str  # with enough digits to round-trip exactly


# Keyed by `dtype.name`, because `dtype.char` differs between platforms.
_ELEMENT_TYPES = {
    "bool": _ElementType("unsigned char", "B", "{:d}"),
    "uint16": _ElementType("uint16_t", "H", "{:d}"),
    "int32": _ElementType("int32_t", "i", "{:d}"),
    "float32": _ElementType("float", "f", "{:.9g}"),
    "float64": _ElementType("double", "d", "{!r}"),
}


@dataclasses.dataclass(frozen=True)
class _TemplateStage:
    """The trees of one stage of an autoregressive policy, and their number of outputs."""

    index: int
    first_tree: int
    stop_tree: int
    size: int

    @property
    def encoded_levels(self) -> Floats:
        """The value of each level in [−1, 1], as [level, 1]."""
        encode = inspect.unwrap(encode_level)  # as plain Python
        return np.array([[encode(level, self.size)] for level in range(self.size)])


def render_python(policy: Policy) -> bytes:
    return _render_template("python", policy, pack_policy(policy, MAX_SOURCE_PARAMETERS)).encode()


def render_c(policy: Policy) -> bytes:
    _check_action_codes(policy)
    return _render_template("c", policy, pack_policy(policy, MAX_SOURCE_PARAMETERS)).encode()


def render_onnx(policy: Policy) -> bytes:
    try:
        import onnx
        import onnx.inliner
    except ImportError:
        raise make_missing_extra_error("Export to ONNX", "onnx") from None
    _check_action_codes(policy)
    arrays, constants = pack_policy(policy, MAX_ONNX_PARAMETERS), _ConstantPool()
    model = onnx.parser.parse_model(_render_template("onnx", policy, arrays, constant=constants.add_constant))
    model = onnx.inliner.inline_local_functions(model)
    model.opset_import.pop()  # the domain of the inlined functions
    for name, array in (arrays | constants.arrays).items():
        if name not in ("stage_starts", "stage_sizes"):  # the graph unrolls the stages
            array = array.astype(np.int32) if array.dtype == np.uint16 else array  # Gather takes no 16-bit indices
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    metadata = {"features": encode_header(policy.observations.features, "observations.features")}
    if isinstance(policy.actions, DiscreteActionSpace):
        metadata["actions"] = policy.actions.labels
    else:
        metadata["components"] = encode_header(policy.actions.components, "factored_actions.components")
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    return model.SerializeToString()


class _ConstantPool:
    """The constants that an ONNX template uses, each stored once."""

    def __init__(self) -> None:
        self.arrays: Arrays = {}
        self._names: dict[tuple[Any, ...], str] = {}

    def add_constant(self, value: ArrayLike) -> str:
        """Return the name of an initializer that holds `value`. Integers are int64."""
        array = np.asarray(value)
        array = array.astype(np.int64) if array.dtype.kind in "iu" else array
        name = self._names.setdefault((array.dtype, array.shape, array.tobytes()), f"constant_{len(self._names)}")
        self.arrays[name] = array
        return name


class ExportFormat(NamedTuple):
    suffix: str
    render: Callable[[Policy], bytes]


FORMATS = {
    "python": ExportFormat(".py", render_python),
    "c": ExportFormat(".c", render_c),
    "onnx": ExportFormat(".onnx", render_onnx),
}


def _get_action_codes(actions: DiscreteActionSpace) -> NDArray[Any]:
    """Return the code that C and ONNX exports return for each action: its label if an integer, and else its index."""
    codes = actions.codes
    if codes.dtype == np.bool_:
        return codes.astype(np.int64)
    return codes if codes.dtype.kind in "iu" else np.arange(len(codes))


def _check_action_codes(policy: Policy) -> None:
    """Raise QForestError unless every action code fits in int32 and differs from NO_ACTION."""
    if not isinstance(policy.actions, DiscreteActionSpace):
        return
    if max(map(abs, _get_action_codes(policy.actions).ravel().tolist())) >= -NO_ACTION:
        raise QForestError(f"This format returns 32-bit codes, which cannot hold the {policy.actions}. Use Python.")


def _list_stages(policy: Policy) -> list[_TemplateStage]:
    if policy.stage_starts is None:
        return []
    sizes = get_stage_sizes(policy.actions, policy.grid_size)
    ranges = zip(itertools.pairwise(policy.stage_starts.tolist()), sizes, strict=True)
    return [_TemplateStage(index, *trees, size) for index, (trees, size) in enumerate(ranges)]


def _render_template(directory: str, policy: Policy, arrays: Arrays, **context: Any) -> str:
    """Render the template in `directory` for the form of `policy`."""
    stages, template = _list_stages(policy), "factored"
    if isinstance(policy.actions, DiscreteActionSpace):
        template, context["codes"] = "autoregressive" if stages else "action_values", _get_action_codes(policy.actions)
    template_file = _get_jinja_environment().get_template(f"{directory}/{template}.jinja")
    return template_file.render(
        context,
        features=policy.observations.features,
        parts=[(part.path, part.shape) for part in policy.observations.parts],
        actions=policy.actions,
        is_factored=template == "factored",
        mask_size=len(policy.actions.all_allowed),
        mask_names=get_mask_column_names(policy.actions.mask_labels, policy.observations.names),
        stages=stages,
        has_grid=policy.grid_size > 0,
        arrays=arrays,
        tree_count=len(arrays["roots"]),
        model_count=arrays["intercepts"].shape[1],
        input_width=policy.form.input_width,
        slope_count=policy.forest.inputs.shape[1],
        max_value=MAX_COLUMN_VALUE,
        no_action=NO_ACTION,
        element_types=_ELEMENT_TYPES,
        version=qforest.__version__,
    )


@functools.cache
def _get_jinja_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("qforest.policy.export"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"python": repr, "c": _format_c_string, "numbers": _format_numbers}
    return environment


def _format_numbers(array: NDArray[Any]) -> str:
    """Return the flattened `array` as comma-separated literals that are valid in both C and JSON."""
    number_format = _ELEMENT_TYPES[array.dtype.name].number_format
    flat = array.ravel()
    lines = (flat[start : start + _NUMBERS_PER_LINE].tolist() for start in range(0, len(flat), _NUMBERS_PER_LINE))
    return ",\n".join("    " + ", ".join(map(number_format.format, line)) for line in lines)


def _format_c_string(text: str) -> str:
    """Return `text` as a C string literal. It is one line of ASCII without trigraphs, so is safe in a comment."""
    escaped = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\?*' else f"\\{byte:03o}"
        for byte in text.encode(errors="replace")
    )
    return f'"{"".join(escaped)}"'
