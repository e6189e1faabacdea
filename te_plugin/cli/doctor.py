"""`te-plugin doctor`: the probes, and for each recipe whether it runs natively."""

import jax
from rich.console import Console
from rich.table import Table
from rich.text import Text

from te_plugin.ops.attention.op import FORWARD
from te_plugin.ops.cross_entropy.op import SWEEP
from te_plugin.ops.grouped_matmul.op import GROUPED_MATMUL
from te_plugin.ops.matmul.op import MATMUL
from te_plugin.recipe import RECIPES, Float8CurrentScaling, Recipe, auto, from_name
from te_plugin.runtime import probes, registry, resolver
from te_plugin.runtime.registry import CUDA, Call, dotted


def _outcome(choice: resolver.Choice, instead: str = "emulated in plain JAX") -> str:
    if choice.refusal:
        emulated = instead if choice.is_reference else "emulated on bfloat16 GEMMs"
        return f"{emulated}: {choice.refusal}"
    untested = choice.backend.name == CUDA and probes.capabilities().compute_capability != (9, 0)
    return f"native, on {choice.backend.name}" + (
        " (never run on this kind of GPU)" if untested else ""
    )


def _status(recipe: Recipe) -> str:
    if isinstance(recipe, auto):
        return _outcome(
            MATMUL.choose("auto", Call(casts=Float8CurrentScaling().casts)), "quantizes nothing"
        )
    if recipe.casts is None:
        return "native"
    return _outcome(MATMUL.choose("auto", Call(casts=recipe.casts)))


def _attention_status(*features: str) -> str:
    call = Call(
        (jax.typeof(jax.ShapeDtypeStruct((1, 1024, 8, 128), "bfloat16")),) * 3, (), features
    )
    choice = FORWARD.choose("auto", call)
    if choice.refusal:
        return f"not used: {choice.refusal}"
    return f"native, on {FORWARD.pick(choice.backend, call).name} flash attention"


def doctor() -> None:
    registry.load_plugins()
    machine = probes.capabilities()
    gpus = ", ".join(map(dotted, machine.compute_capabilities))
    sections = {
        "This machine": {
            "GPUs": f"compute capability {gpus}" if gpus else "none that JAX can see",
            "CUDA": dotted(machine.cuda_version),
            "cuBLASLt": dotted(machine.cublaslt_version),
            "cuDNN": dotted(machine.cudnn_version),
            "JAX": dotted(machine.jax_version),
            "XLA_FLAGS": machine.xla_flags or "not set",
            "CUDA extension": machine.extension_problem or "loaded",
        },
        "Kernels": {
            "flash attention": _attention_status(),
            "packed attention": _attention_status("ids"),
            "soft-capped attention": _attention_status("soft cap"),
            "grouped GEMM": _outcome(GROUPED_MATMUL.choose("auto"), "not used"),
            "fused loss": _outcome(SWEEP.choose("auto"), "in plain JAX"),
        },
        "Recipes": {name: _status(from_name(name)) for name in RECIPES},
    }
    console = Console(width=None if Console().is_terminal else 250)
    for title, rows in sections.items():
        table = Table(box=None, show_header=False)
        for name, value in rows.items():
            table.add_row(name, Text(value))
        console.print(Text(title, "bold"), table)
