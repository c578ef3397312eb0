"""A kernel's control flow, and the module around it."""

import re
from collections.abc import Iterable, Mapping
from itertools import count

from rocke.core.arch import ArchTarget
from rocke.core.python_engine._instructions import Expansion
from rocke.core.python_engine._reader import Kernel, Op, Region, Var
from rocke.core.python_engine._spelling import constant, declaration, quote, spell, symbol

_PTX_LAYOUT = "e-p6:32:32-i64:64-i128:128-i256:256-v16:16-v32:32-n16:32:64"
_AMD_INPUTS = (
    "completion-action", "default-queue", "dispatch-id", "dispatch-ptr", "flat-scratch-init",
    "heap-ptr", "hostcall-ptr", "implicitarg-ptr", "lds-kernel-id", "multigrid-sync-arg",
    "queue-ptr", *(f"work{what}-id-{axis}" for what in ("group", "item") for axis in "xyz"),
)  # fmt: skip

Edge = tuple[list[Var], str]  # values, and the block that they come from


class _Body:
    def __init__(self, target: ArchTarget, flavor: Mapping[str, str], lds: str) -> None:
        self._target = target
        self._flavor = flavor
        self._lds = lds
        self._values, self._ops, self._labels = count(), count(), count()
        self._block = "entry"
        self.lines = ["entry:"]
        self.declarations: dict[str, str] = {}
        self.inputs: set[str | None] = set()
        self.places: dict[tuple[bytes, int], int] = {}

    def _name(self, values: Iterable[Var]) -> None:
        for value in values:
            value.text = f"%v{next(self._values)}"

    def _start(self, block: str) -> None:
        self._block = block
        self.lines.append(f"{block}:")

    def _add(self, op: Op, *lines: str) -> None:
        debug = f", !dbg !{self.places[op.place]}" if op.place else ""
        if op.array and "ptx" not in self._target.features:
            name, start, size = op.array
            debug += f", !rocke.array !{{!{quote(name)}, i32 {start}, i32 {size}}}"
        self.lines += [f"  {line}{debug}" for line in lines]

    def write(self, region: Region) -> Edge:
        for op in region.ops:
            if op.row.name == "const":
                op.results[0].text = constant(op.results[0].type, op.attributes[0])
                continue
            if op.place:
                self.places.setdefault(op.place, 4 + len(self.places))
            if op.regions:
                flow = {"if": self._if, "for": self._for, "while": self._while}[op.row.name]
                flow(op, f"{op.row.name}{next(self._labels)}")
            else:
                self._plain(op)
        return region.yields, self._block

    def _plain(self, op: Op) -> None:
        self._name(op.results)
        expansion = Expansion(op, f"%t{next(self._ops)}.", self._target, self._flavor, self._lds)
        if op.row.structural:
            self._add(op, *(expansion.pack() if op.row.name == "pack" else expansion.slice()))
            return
        if (lowering := op.row.lowering(self._target.features, op.bound)) is None:
            types = f" on {', '.join(map(str, op.bound.values()))}" if op.bound else ""
            raise ValueError(f"{self._target.gfx} has no op {op.row.name}{types}.")
        lines = list(expansion.by_table(lowering))
        self.inputs.add(lowering.get("input"))
        self.declarations.update(filter(None, map(declaration, lines)))
        self._add(op, *lines)

    def _if(self, op: Op, name: str) -> None:
        self._add(op, f"br i1 {op.operands[0].text}, label %{name}.then, label %{name}.else")
        edges = []
        for part, region in zip(("then", "else"), op.regions):
            self._start(f"{name}.{part}")
            edges.append(self.write(region))
            self._add(op, f"br label %{name}.end")
        self._start(f"{name}.end")
        self._name(op.results)
        self.lines += _phis(op.results, *edges)

    def _for(self, op: Op, name: str) -> None:
        (lower, upper, step, *initial), (body,), before = op.operands, op.regions, self._block
        kind, index = spell(lower.type), body.arguments[0]
        choose = f", label %{name}, label %{name}.end"
        self._add(
            op,
            f"%{name}.any = icmp slt {kind} {lower.text}, {upper.text}",
            f"br i1 %{name}.any{choose}",
        )
        self._start(name)
        top = len(self.lines)
        self._name(body.arguments)
        yields, last = self.write(body)
        self._add(
            op,
            f"%{name}.left = sub {kind} {upper.text}, {index.text}",
            f"%{name}.more = icmp ugt {kind} %{name}.left, {step.text}",
            f"%{name}.next = add {kind} {index.text}, {step.text}",
            f"br i1 %{name}.more{choose}",
        )
        again = [Var(index.type, f"%{name}.next"), *yields]
        self.lines[top:top] = _phis(body.arguments, ([lower, *initial], before), (again, last))
        self._start(f"{name}.end")
        self._name(op.results)
        self.lines += _phis(op.results, (initial, before), (yields, last))

    def _while(self, op: Op, name: str) -> None:
        (test, body), before = op.regions, self._block
        self._add(op, f"br label %{name}")
        self._start(name)
        top = len(self.lines)
        self._name(op.results)
        for result, tested, carried in zip(op.results, test.arguments, body.arguments):
            tested.text = carried.text = result.text
        (condition,), _ = self.write(test)
        self._add(op, f"br i1 {condition.text}, label %{name}.body, label %{name}.end")
        self._start(f"{name}.body")
        back = self.write(body)
        self._add(op, f"br label %{name}")
        self.lines[top:top] = _phis(op.results, (op.operands, before), back)
        self._start(f"{name}.end")


def _phis(results: list[Var], *edges: Edge) -> list[str]:
    return [
        f"  {result.text} = phi {spell(result.type)} "
        + ", ".join(f"[{values[index].text}, %{block}]" for values, block in edges)
        for index, result in enumerate(results)
    ]


def _parameters(kernel: Kernel) -> Iterable[str]:
    for index, (value, label) in enumerate(zip(kernel.body.arguments, kernel.parameter_names)):
        plain = re.fullmatch(rb"[A-Za-z_]\w{0,254}", label)
        value.text = f"%arg.{label.decode()}" if plain else f"%arg{index}"
        by_value = 'byval([128 x i8]) align 64 "nvvm.grid_constant" '
        yield f"{spell(value.type)} {by_value * (value.type.name == 'tensormap')}{value.text}"


def _attributes(
    kernel: Kernel, target: ArchTarget, flavor: Mapping[str, str], body: _Body
) -> Iterable[str]:
    threads = kernel.block or 1024
    waves_on_simd = -(-threads // (target.wave_size * target.simds))
    yield f'convergent nounwind "target-cpu"="{target.gfx}"'
    if "ptx" in target.features:
        yield f'"nvvm.maxntid"="{threads}"'
        sharing = target.simds // -(-threads // target.wave_size) or 1
        yield f'"nvvm.minctasm"="{kernel.waves * sharing // waves_on_simd or 1}"'
        if kernel.cluster > 1:
            yield f'"nvvm.cluster_dim"="{kernel.cluster},1,1"'
        return
    yield f'"amdgpu-flat-work-group-size"="1,{threads}" "uniform-work-group-size"="true"'
    if kernel.waves:
        yield f'"amdgpu-waves-per-eu"="{kernel.waves}"'
    if "agprs" in target.features and (kernel.waves > 0 or waves_on_simd > 1):
        yield flavor["no_agprs"]
    yield from (f'"amdgpu-no-{name}"' for name in _AMD_INPUTS if name not in body.inputs)


def _line_table(
    kernel: Kernel, places: Mapping[tuple[bytes, int], int], ptx: bool
) -> Iterable[str]:
    def file(name: bytes) -> str:
        safe = re.sub(rb'[^ -~]|["\\]' if ptx else rb"[\0-\x1f]", b"?", name)
        return f'!DIFile(filename: {quote(safe)}, directory: "")'

    first = file(next(iter(places))[0])
    yield "!llvm.dbg.cu = !{!2}"
    yield '!1 = !{i32 2, !"Debug Info Version", i32 3}'
    yield (
        f"!2 = distinct !DICompileUnit(language: DW_LANG_Python, file: {first}, isOptimized: true, "
        f"emissionKind: {'DebugDirectivesOnly' if ptx else 'LineTablesOnly'})"
    )
    yield (
        f'!3 = distinct !DISubprogram(name: "{symbol(kernel.name)}", file: {first}, '
        "type: !DISubroutineType(types: !{}), spFlags: DISPFlagDefinition, unit: !2)"
    )
    for (name, line), number in places.items():
        scope = f"!DILexicalBlockFile(scope: !3, file: {file(name)}, discriminator: 0)"
        yield f"!{number} = !DILocation(line: {line}, scope: {scope})"


def write_module(kernel: Kernel, target: ArchTarget, flavor: Mapping[str, str]) -> str:
    ptx = "ptx" in target.features
    parameters = ", ".join(_parameters(kernel))
    lds = f"@rocke$lds${kernel.lds}" if ptx else "@rocke.lds"
    body = _Body(target, flavor, lds)
    body.write(kernel.body)

    head = f"define {'ptx' if ptx else 'amdgpu'}_kernel void @{symbol(kernel.name)}({parameters})"
    lines = [
        f'target datalayout = "{_PTX_LAYOUT if ptx else flavor["data_layout"]}"',
        f'target triple = "{"nvptx64-nvidia-cuda" if ptx else "amdgcn-amd-amdhsa"}"',
    ]
    if kernel.lds:
        dynamic = "external addrspace(3) global [0 x i8]"
        static = f"internal addrspace(3) global [{kernel.lds} x i8] undef"
        lines += ["", f"{lds} = {dynamic if ptx else static}, align 1024"]
    lines += [
        "",
        f"{head} #0{' !dbg !3' if body.places else ''} {{",
        *body.lines,
        "  ret void",
        "}",
        "",
    ]
    lines += [body.declarations[name] for name in sorted(body.declarations)]
    lines += ["", f"attributes #0 = {{ {' '.join(_attributes(kernel, target, flavor, body))} }}"]
    if flags := ["!0"] * (not ptx) + ["!1"] * bool(body.places):
        lines += ["", f"!llvm.module.flags = !{{{', '.join(flags)}}}"]
    if not ptx:
        lines.append('!0 = !{i32 1, !"amdhsa_code_object_version", i32 500}')
    if body.places:
        lines += _line_table(kernel, body.places, ptx)
    return "\n".join(lines) + "\n"
