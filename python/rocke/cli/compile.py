"""Compile an op's kernel for a target. No GPU is needed."""

import argparse
import shlex
import sys
from collections.abc import Callable

import rocke
from rocke.cli import flags, kernels, output, problems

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
    if options.op == kernels.NAME:
        _compile_own(options)
        return 0
    plan = problems.from_flags(options).plan(options.arch)
    if options.emit == "recipe":
        _deliver_recipe(options, rocke.recipes.Recipe.of(plan))
        return 0
    _deliver_kernel(options, plan.kernel)
    if len(plan.specs) > 1:
        print(
            f"note: this is the main kernel of {len(plan.specs)} launches. For all of them:\n"
            f"  rocke-bundle create -o FILE --arch {options.arch} --call {shlex.quote(plan.call)}"
            f" --config {shlex.quote(plan.config)}",
            file=sys.stderr,
        )
    return 0


def _compile_own(options: argparse.Namespace) -> None:
    """With no problem, its tensors are dense and aligned."""
    if options.problem and options.emit == "recipe":
        options.usage_error("a recipe serves every problem; give --problem to rocke-bundle")
    own = kernels.load(options)
    if options.problem:
        (problem,) = kernels.problem_texts(options, several=False)
        problem = kernels.with_defaults(own, problem)
        plan = own.operation.plan(problem, options.arch, None, options.config or "")
        _deliver_kernel(options, plan.kernel)
        return
    constants = own.operation.read(options.config or "")[1]
    if options.emit == "recipe":
        _deliver_recipe(options, rocke.recipes.Recipe.of(own, **constants))
    else:
        _deliver_kernel(options, own.build(options.arch, **constants))


def _deliver_recipe(options: argparse.Namespace, recipe: "rocke.recipes.Recipe") -> None:
    name = options.output.lower()
    to_read = sys.stdout.isatty() if name == "-" else name.endswith(".json")
    output.deliver(options, recipe.name, recipe.to_json() if to_read else recipe.to_cbor())


def _deliver_kernel(options: argparse.Namespace, kernel: "rocke.KernelDef") -> None:
    emitted = _FORMS[options.emit](kernel, arch=options.arch, codegen=options.codegen or "llvm")
    output.deliver(options, kernel.name, emitted)
