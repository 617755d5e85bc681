"""Compiles a piece for any processor, without running it, and finds its hot loop."""

import re

from llvmlite import binding, ir

from numgemm.cpu.machine import native


def compile_for(piece, triple, processor):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    module = ir.Module("piece")
    module.triple = triple
    native.write_function(piece, module, "piece", "")
    machine = binding.Target.from_triple(triple).create_target_machine(processor, opt=3, reloc="static")
    parsed = binding.parse_assembly(str(module))
    if hasattr(binding, "create_pass_builder"):
        passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
        passes.getModulePassManager().run(parsed, passes)
    else:  # the llvmlite of Numba 0.59
        passes, manager = binding.create_pass_manager_builder(), binding.create_module_pass_manager()
        passes.opt_level = 3
        machine.add_analysis_passes(manager)
        passes.populate(manager)
        manager.run(parsed)
    return machine.emit_assembly(parsed)


def hot_loop(assembly, instruction):
    """The lines of the innermost loop that has the most of an instruction."""
    loops = re.findall(
        r"^(\.LBB\w+):.*\n((?:[^.\n].*\n)*?)\s+(?:j\w+|b\.\w+|cbn?z\s+\w+,)\s+\1\n", assembly, re.M
    )
    return max((body for _, body in loops), key=lambda body: body.count(instruction)).splitlines()
