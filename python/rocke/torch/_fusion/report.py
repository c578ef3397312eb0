"""What was fused and what was left."""

from collections import Counter
from dataclasses import dataclass, field

from torch import fx
from torch._ops import OpOverload

from rocke.torch._fusion.memory import is_view
from rocke.torch._fusion.nodes import checkpointed, given, is_tensor, name_of, shape

_HEAVY = ("mm", "conv", "attention", "norm", "softmax")
_NOTHING = ("empty", "contiguous", "sym_", "_assert", "lift_fresh")
# The arguments that tell nothing of what was fused.
_DETAILS = {
    "norm_eps", "eps", "weight", "sin", "positions", "bias1", "bias2",
    "b1", "b2", "host_device", "codegen", "operand0", "operand1", "operand2", "operand3", "scale",
}  # fmt: skip


@dataclass
class Report:
    """How often a graph has each of rocke's ops, and each of PyTorch's. Printing gives a table.

    Attributes:
        fused: counts by the op's name, the shapes of its main tensors, and its other arguments.
        left: counts by the ATen op's name and the reason why it stays.
    """

    fused: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    left: Counter[tuple[str, str]] = field(default_factory=Counter)

    def __add__(self, other: "Report") -> "Report":
        return Report(self.fused + other.fused, self.left + other.left)

    def __str__(self) -> str:
        lines = [f"On rocke: {self.fused.total()} ops"]
        for (name, shapes, rest), count in self.fused.items():
            lines.append(f"{count:5}  {name} {shapes}" + (f" with {rest}" if rest else ""))
        lines.append(f"Left to PyTorch: {self.left.total()} ops")
        for reason in dict.fromkeys(reason for _, reason in self.left):
            ops = [f"{n} {name}" for (name, why), n in self.left.most_common() if why == reason]
            lines.append(f"       {', '.join(ops)}: {reason}")
        return "\n".join(lines)


def report_of(graph: fx.Graph) -> Report:
    report = Report()
    for node in graph.nodes:
        name = name_of(node)
        if name.startswith("rocke."):
            report.fused[_described(node)] += 1
        elif isinstance(node.target, OpOverload):
            if not is_view(node) and not name.startswith(_NOTHING):
                report.left[name, _reason(node)] += 1
        elif hasattr(node.target, "namespace") and not checkpointed(node):
            report.left[node.target.name(), "rocke does not look inside it"] += 1
    return report


def _described(node: fx.Node) -> tuple[str, str, str]:
    arguments = given(node)
    required = [each.name for each in node.target._schema.arguments if not each.has_default_value()]
    main = [arguments.pop(key) for key in (*required[:3], "b1", "b2") if key in arguments]
    rest = [
        key if is_tensor(each) or key == "epilogue" or each is True else f"{key}={each}"
        for key, each in arguments.items()
        if key not in _DETAILS and key not in required and each is not False
    ]
    shapes = " ".join(str(list(shape(each))).replace(" ", "") for each in main)
    return name_of(node).removeprefix("rocke."), shapes, ", ".join(rest)


def _reason(node: fx.Node) -> str:
    if "left" in node.meta:
        return str(node.meta["left"])
    if node.meta.get("opaque") and any(word in name_of(node) for word in _HEAVY):
        return (
            "it has out=, or an operand is written later, a subclass, or of a size that data sets"
        )
    return "no pattern takes them"
