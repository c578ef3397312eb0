"""Compile an op's kernel for a target. No GPU is needed."""

import argparse
import shlex
import sys
from collections.abc import Callable

import rocke
from rocke.cli import flags, output, problems

# What --emit offers: each takes a KernelDef and the keywords of compile_kernel.
_FORMS: dict[str, Callable[..., str | bytes]] = {
    "ir": lambda kernel, **how: rocke.print_ir(kernel),
    "ll": lambda kernel, arch, **how: rocke.lower_kernel_to_llvm(kernel, arch=arch),
    "machine": lambda kernel, arch, **how: str(rocke.machine.select(kernel, arch)),
    "asm": lambda kernel, **how: rocke.compile_kernel(kernel, **how).assembly,
    "binary": lambda kernel, **how: rocke.compile_kernel(kernel, **how).hsaco,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for op in problems.op_parsers(parser):
        flags.add_arch(op)
        flags.add_codegen(op, default=None)
        op.add_argument(
            "--emit",
            choices=[*_FORMS, "recipe"],
            default="binary",
            type=str.lower,
            help="rocke's IR, LLVM IR, machine IR, assembly, the HSACO or PTX, or a recipe for "
            "rocke-replay (default: binary)",
        )
        output.add_destination(op)


def run(options: argparse.Namespace) -> int:
    output.check_destination(options)
    if options.emit == "ll" and options.codegen == "direct":
        options.usage_error("the direct code generator makes no LLVM IR; use --emit machine")
    if options.emit == "recipe" and options.codegen == "direct":
        options.usage_error("a recipe is compiled by LLVM; leave out --codegen direct")
    if options.emit == "machine" and options.codegen == "llvm":
        options.usage_error("machine IR is the direct code generator's; leave out --codegen llvm")
    plan = problems.from_flags(options).plan(options.arch)
    if options.emit == "recipe":
        recipe = rocke.recipes.Recipe.of(plan)
        name = options.output.lower()
        to_read = sys.stdout.isatty() if name == "-" else name.endswith(".json")
        output.deliver(options, recipe.name, recipe.to_json() if to_read else recipe.to_cbor())
        return 0
    kernel = plan.kernel
    emitted = _FORMS[options.emit](kernel, arch=options.arch, codegen=options.codegen or "llvm")
    output.deliver(options, kernel.name, emitted)
    if len(plan.specs) > 1:
        print(
            f"note: this is the main kernel of {len(plan.specs)} launches. For all of them:\n"
            f"  rocke-bundle create -o FILE --arch {options.arch} --call {shlex.quote(plan.call)}"
            f" --config {shlex.quote(plan.config)}",
            file=sys.stderr,
        )
    return 0
