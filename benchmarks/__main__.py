"""Measures the figures of docs/performance.md. `steps` gives the headline."""

import argparse
import inspect
import os
from collections.abc import Callable, Collection

import jax
from jaxtyping import PyTree

import te_plugin as te
from benchmarks import (
    attention,
    blocks,
    break_even,
    busy,
    compiling,
    experts,
    flax_layer,
    ops,
    recurrences,
    sampling,
    steps,
    trainers,
)
from benchmarks.jobs import JOBS
from benchmarks.timing import BASELINE, CONFIGS

Options = dict[str, dict[str, PyTree]]


def _one_of(known: Collection[str]) -> Callable[[str], str]:
    def checked(name: str) -> str:
        if name not in known:
            raise argparse.ArgumentTypeError(f"no {name!r}; choose from {', '.join(known)}")
        return name

    return checked


def _some(flag: str, known: Collection[str], default: str) -> Options:
    def names(text: str) -> list[str]:
        return [*map(_one_of(known), text.split(","))]

    what = f"some of {', '.join(known)}, joined by commas (default: {default})"
    return {flag: {"type": names, "default": default, "help": what}}


def _contenders(default: str, known: Collection[str] = CONFIGS) -> Options:
    return _some("--contenders", known, ",".join(f"ours_{name}" for name in default.split()))


def _switch(flag: str, what: str) -> Options:
    return {flag: {"action": "store_true", "help": what}}


def _number(flag: str, what: str, default: int | None = None) -> Options:
    return {flag: {"type": int, "default": default, "help": what}}


def _peers(what: str) -> Options:
    return {"--peers": {"metavar": "FILE", "help": f"a Python file that defines {what}"}}


def shape(text: str) -> tuple[int, int]:
    tokens, width = map(int, text.split("x"))
    return tokens, width


_KERNELS = _switch("--kernels", "also give the time of each kind of kernel, and of the longest")
_LARGE = _some("--sizes", blocks.BLOCKS, "gpt,llama")
_RECIPE: Options = {
    "--recipe": {
        "nargs": "+",
        "default": ["Float8CurrentScaling"],
        "metavar": ("NAME", "FIELD=VALUE"),
        "help": "such as Float8CurrentScaling fp8_format=E4M3 accumulation=fast",
    }
}
_FP8 = "auto current current_fast delayed_split delayed rowwise block"
_RECURRENT = "delta", "kda", "conv", "mamba2"
_TUNIX_ATTENTION = "Tunix's default; or its flash attention, with the mask or with none"

COMMANDS: dict[Callable[[argparse.Namespace], None], list[Options]] = {
    steps.steps: [
        {"jobs": {"nargs": "*", "type": _one_of(JOBS), "help": ", ".join(JOBS)}},
        _some("--contenders", [BASELINE, *CONFIGS], "flash,ours_auto,ours_head"),
        _number("--batch", "rows in a batch, in place of each job's own"),
        _KERNELS,
    ],
    steps.gradient_bias: [
        {"job": {"choices": JOBS}},
        _contenders("auto head delayed_split rowwise block current current_e4m3"),
        _number("--draws", "how many sets of random weights to average over", 6),
        _switch("--long-fast-sums", "lift the limit on a fast sum's length, to show why it exists"),
    ],
    blocks.blocks: [
        _some("--sizes", blocks.BLOCKS, "gpt,llama,small"),
        _contenders(f"{_FP8} mxfp8 nvfp4"),
        _peers("PEERS = {label: a function from a size's name to a Linen block}"),
        _KERNELS,
    ],
    blocks.meshes: [_contenders("delayed")],
    blocks.attention: [_LARGE, _contenders("bf16 current")],
    flax_layer.layer: [_LARGE],
    experts.experts: [
        _contenders("bf16 current current_fast block"),
        _peers("EXPERT_PEERS = {label: a function like ragged_dot}"),
    ],
    experts.expert_layers: [_contenders("current delayed block"), _KERNELS],
    attention.attention_alone: [],
    attention.attention_lengths: [],
    attention.wide_heads: [],
    ops.softmax: [_peers("SOFTMAX_PEERS = {label: softmax(logits / 8, mask, softmax_type)}")],
    ops.cast: [],
    recurrences.recurrences: [_some("--layers", _RECURRENT, ",".join(_RECURRENT)), _KERNELS],
    break_even.break_even: [
        _RECIPE,
        _some("--layers", break_even.CASES, ",".join(break_even.CASES)),
        {"--shapes": {"nargs": "+", "type": shape, "help": "tokens x width, such as 16384x1024"}},
    ],
    experts.expert_break_even: [_RECIPE],
    busy.busy: [],
    sampling.sampling: [],
    compiling.tracing: [{"depths": {"nargs": "*", "type": int, "help": "numbers of layers"}}],
    compiling.compile_time: [],
    trainers.training: [],
    trainers.tunix: [
        {"--model": {"choices": ["llama3.2-1b", "qwen3-1.7b"], "default": "llama3.2-1b"}},
        {
            "--attention": {
                "choices": ["plain", "masked", "causal"],
                "default": "plain",
                "help": _TUNIX_ATTENTION,
            }
        },
        _number("--batch", "rows in a batch", 8),
        _number("--length", "tokens in a row", 2048),
        _number("--steps", "how many are timed", 16),
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    subcommands = parser.add_subparsers(required=True, metavar="SUBCOMMAND")
    for run, options in COMMANDS.items():
        about = inspect.getdoc(run) or ""
        own = subcommands.add_parser(run.__name__, help=about.split("\n")[0], description=about)
        own.set_defaults(run=run)
        for option in [*options, _switch("--shrunk", "toy sizes, for a CPU")]:
            for flag, settings in option.items():
                own.add_argument(flag, **settings)
    args = parser.parse_args()
    if args.run not in (compiling.compile_time, sampling.sampling):
        # XLA's Triton GEMMs take minutes to tune. With a sampler's few rows they are its fastest.
        os.environ.setdefault("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=false")
    # The baselines need nearly all the memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", ".93")
    args.run(args)
    # Last, as `training` starts processes that need the GPU's memory.
    print(f"\n{jax.devices()[0].device_kind}: {te.capabilities()}")


if __name__ == "__main__":
    main()
