"""Stored pickles load, and new ones name only public things."""

import copy
import functools
import io
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import te_plugin as te

import pickled_models
from helpers import assert_identical, nnx_or_skip, normal

FIXTURES = Path(__file__).parent / "fixtures" / "pickles_format_1"
X, KEY = normal(0, 8, 16), jax.random.key(0)


def fresh(name):
    """What the file of that name was made from."""
    config, causal = pickled_models.CONFIG, te.ops.SoftmaxType.SCALED_UPPER_TRIANG_MASKED
    if name == "nnx":
        nnx_or_skip()
        return te.swap(pickled_models.nnx_class()(), config)
    return {
        "linen": lambda: te.swap(pickled_models.LinenMlp(), config),
        "function": lambda: te.swap_function(pickled_models.plain_mlp, config),
        "on_our_layers": lambda: te.swap(te.flax.Softmax(softmax_fusion_type=causal), "auto"),
        "on_our_ops": lambda: te.swap_function(
            functools.partial(te.ops.dense, recipe="BF16"), "none"
        ),
    }[name]()


CALLS = {
    "linen": lambda model: model.apply(pickled_models.LinenMlp().init(KEY, X), X),
    "nnx": lambda model: model(X),
    "function": lambda model: model({"up": normal(1, 16, 32), "down": normal(2, 32, 16)}, X),
    "on_our_layers": lambda model: model.apply({}, X[None, None]),
    "on_our_ops": lambda model: model(X, X.T),
}


def behaviour(name, *models):
    """With several models in one step, they must share their scales."""

    def step():
        return [CALLS[name](model) for model in models]

    return te.with_scales(step)(te.init_scales(step)), te.explain(step).layers


def assert_alike(name, models, expected):
    (ours, our_layers), (theirs, their_layers) = (
        behaviour(name, *models),
        behaviour(name, *expected),
    )
    assert_identical(ours, theirs)
    assert our_layers == their_layers


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", CALLS)
def test_each_format_loads(name, version):
    expected = fresh(name)
    loaded = pickle.loads(
        (FIXTURES.with_name(f"pickles_format_{version}") / f"{name}.pickle").read_bytes()
    )
    assert_alike(name, [loaded, pickle.loads(pickle.dumps(loaded))], [expected] * 2)


def test_format_1_loads_before_anything_is_imported():
    script = (
        f"import pickle; print(pickle.load(open({str(FIXTURES / 'on_our_ops.pickle')!r}, 'rb')))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_format_1_takes_no_name_from_a_module_that_exists(tmp_path):
    (tmp_path / "experts.py").write_text("REAL = True")
    script = (
        f"import te_plugin.ops; te_plugin.ops.__path__.append({str(tmp_path)!r})\n"
        "from te_plugin.ops.experts import REAL"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", CALLS)
def test_new_pickles_name_only_public_things(name):
    class Checking(pickle.Unpickler):
        def find_class(self, module, member):
            if module.startswith("te_plugin"):
                assert module in (
                    "te_plugin",
                    "te_plugin.flax",
                    "te_plugin.ops",
                    "te_plugin.recipe",
                )
                assert member in sys.modules[module].__all__
            return super().find_class(module, member)

    model = fresh(name)
    twins = Checking(io.BytesIO(pickle.dumps(model))).load(), copy.deepcopy(model), copy.copy(model)
    assert_alike(name, [model, *twins], [model] * 4)


def test_an_nnx_pickle_keeps_shared_variables_and_each_modules_path():
    model = fresh("nnx")
    loaded, kernel = pickle.loads(pickle.dumps((model, model.up.kernel)))
    assert loaded.up.kernel is kernel
    assert [layer.path for layer in te.explain(loaded.up, X).layers] == ["up"]
