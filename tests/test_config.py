import dataclasses

import hydra
import jax.numpy as jnp
import pytest
from flax import linen as nn
from omegaconf import OmegaConf

import te_plugin as te
from te_plugin.config import conf_folder, parse

from helpers import CURRENT, error, init, layers_of, nnx_or_skip, normal, with_gradients

MODEL = nn.Sequential([nn.Dense(16), nn.relu, nn.Dense(8), nn.Dense(8)])
X = normal(0, 12, 16)


def compose(*overrides):
    with hydra.initialize_config_dir(str(conf_folder() / "demo"), version_base="1.3"):
        return hydra.compose("config", list(overrides)).te


def test_every_spelling_gives_the_same_settings():
    recipe = te.recipe.Float8CurrentScaling(fp8_format=te.recipe.Format.E4M3, accumulation="fast")
    section = {"fp8_format": "e4m3", "accumulation": ["fast"] * 3}
    mapping = {"recipe": "float8currentscaling", CURRENT: section}
    overrides = (
        f"te.recipe={CURRENT}",
        f"te.{CURRENT}.fp8_format=E4M3",
        f"te.{CURRENT}.accumulation=fast",
    )
    for config in (recipe, mapping, OmegaConf.create(mapping), compose(*overrides)):
        assert parse(config).recipe == recipe
    assert parse(compose()) == parse("auto") == parse({})


def test_the_schema_is_typed():
    with pytest.raises(hydra.errors.ConfigCompositionException, match="margin"):
        compose("te.DelayedScaling.margin=wide")


def test_a_recipes_fields_apply_wherever_it_is_used():
    settings = parse(
        compose(
            "te.rules=[{match:mlp,recipe:DelayedScaling}]",
            "te.DelayedScaling.margin=2",
            f"te.{CURRENT}.use_power_2_scales=true",
        )
    )
    assert settings.recipe_for("block/mlp/up").margin == 2
    assert settings.auto_recipe.use_power_2_scales


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("Float8CurrentScale", "Did you mean 'Float8CurrentScaling'"),
        ({"recipe": None}, "There is no recipe None"),
        (te.recipe.DelayedScaling, r"Pass an instance: DelayedScaling\(\)"),
        ({"recipie": "BF16"}, "Did you mean 'recipe'"),
        ({"te": {"recipe": "BF16"}}, "cfg.te"),
        ({"backend": "cude"}, "Did you mean 'cuda'"),
        ({"fallback": "silent"}, "warn, error"),
        ({"name": ""}, "non-empty string"),
        ({"DelayedScaling": {"marjin": 1}}, "Did you mean 'margin'"),
        ({"DelayedScaling": {"margin": -1}}, "whole number from 0"),
        ({"DelayedScaling": {"amax_history_len": 0}}, "whole number from 1"),
        ({"DelayedScaling": {"amax_compute_algo": "recent"}}, "Did you mean 'most_recent'"),
        ({CURRENT: {"fp8_format": "E5M2"}}, "E5M2 by E5M2"),
        ({CURRENT: {"accumulation": ["fast"]}}, "three of those"),
        ({CURRENT: {"use_power_2_scales": "no"}}, "true or false"),
        ({"rules": {"match": "a", "recipe": "none"}}, "Give a list"),
        ({"rules": [{"match": "a"}]}, "two keys"),
        ({"rules": [{"match": "*mlp", "recipe": "none"}]}, "not a regular expression"),
        ({"rules": [{"match": "layer_2", "recipe": "none"}]}, "matches no layer.*'layers_2'"),
        ({"rules": [{"match": "kernel", "recipe": "none"}]}, "without its leaf name"),
    ],
)
def test_bad_config_names_the_cause_and_the_repair(config, message):
    with pytest.raises(ValueError, match=message):
        init(te.swap(MODEL, config), X)


@pytest.mark.parametrize(
    "text",
    [
        *(f"te: {word}" for word in ("off", "false", "null", "", "{}", "{rules: }", "{BF16: }")),
        *(f"te: {{recipe: {word}}}" for word in ("off", "no", "null", "'off'", "")),
    ],
)
def test_no_way_of_saying_off_or_nothing_means_auto(text):
    section = OmegaConf.create(text).te
    for use in (
        lambda: te.swap(MODEL, section),
        lambda: te.swap_function(MODEL.apply, section),
        lambda: te.build(nn.Dense, section, features=8),
        lambda: te.install(section),
    ):
        with pytest.raises(ValueError, match="Write `recipe: none`"):
            use()


@pytest.mark.parametrize("word", ["off", "false", "null"])
def test_off_is_refused_after_hydras_schema_too(word):
    with pytest.raises(ValueError, match="Write `recipe: none`"):
        parse(compose(f"te.recipe={word}"))


def test_the_first_matching_rule_wins():
    rules = [{"match": "_2$", "recipe": "BF16"}, {"match": "_[23]", "recipe": "DelayedScaling"}]
    report = te.explain(
        te.swap(MODEL, {"recipe": CURRENT, "rules": rules}).apply, init(MODEL, X), X
    )
    assert [layer.recipe for layer in report.layers] == [CURRENT, "BF16", "DelayedScaling"]
    assert "the rule '_2$'" in report.layers[1].reason
    assert report.quantized_flops_share == pytest.approx((256 + 64) / (256 + 128 + 64))
    assert "layers_3" in str(report)


@pytest.mark.parametrize("field", [{"fp8_format": "E4M3"}, {"use_power_2_scales": True}])
def test_fields_change_the_gradient(field):
    def gradient(**fields):
        model = te.swap(MODEL, te.recipe.Float8CurrentScaling(**fields))
        return with_gradients(model.apply, init(MODEL, X), X)[1][1]

    assert 0.01 < error(gradient(**field), gradient()) < 0.4


def test_a_registered_recipe_gets_a_name_and_a_section(registries):
    @te.register_recipe
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Cautious(te.recipe.DelayedScaling):
        margin: int = 3

    assert parse(compose("te.recipe=Cautious")).recipe.margin == 3
    assert parse(compose("te.recipe=Cautious", "te.Cautious.margin=4")).recipe == Cautious(margin=4)
    with pytest.raises(ValueError, match="is taken"):
        te.register_recipe(type("BF16", (Cautious,), {"__module__": __name__}))
    with pytest.raises(ValueError, match="not a recipe class"):
        te.register_recipe(dict)


@pytest.mark.parametrize("convert", ["none", "partial", "object"])
def test_build_takes_configs_and_recipes_as_instantiate_passes_them(convert):
    recipe = te.recipe.Float8CurrentScaling(accumulation="split")
    composed = compose(f"te.recipe={CURRENT}", f"te.{CURRENT}.accumulation=split")
    for given in (composed, recipe, {"recipe": recipe}):
        node = {"_target_": "te_plugin.config.parse", "config": given}
        assert hydra.utils.instantiate(node, _convert_=convert).recipe == recipe


def test_build_serves_instantiate():
    def instantiate(fields, **kwargs):
        model = {"_target_": "te_plugin.build", "te": "${te}", **fields}
        cfg = OmegaConf.create({"te": compose(f"te.recipe={CURRENT}"), "model": model})
        return hydra.utils.instantiate(cfg.model, **kwargs)

    linen = instantiate({"cls": "flax.linen.Dense", "features": 8}, dtype=jnp.bfloat16)
    assert (linen.features, linen.dtype) == (8, jnp.bfloat16)
    assert layers_of(linen.apply, init(linen, X), X)[""].recipe == CURRENT
    nnx = nnx_or_skip()
    fields = {"cls": "flax.nnx.Linear", "in_features": 16, "out_features": 8}
    assert layers_of(instantiate(fields, rngs=nnx.Rngs(0)), X)[""].recipe == CURRENT


@pytest.mark.parametrize(
    ("given", "fields"),
    [
        ({}, {"fp8_format": "E4M3", "accumulation": "fast"}),
        ({"auto": {"fp8_format": "HYBRID"}}, {"fp8_format": "HYBRID", "accumulation": "fast"}),
        (
            {"Float8CurrentScaling": {"accumulation": "split", "use_power_2_scales": True}},
            {"fp8_format": "E4M3", "accumulation": "split", "use_power_2_scales": True},
        ),
    ],
)
def test_what_auto_quantizes_with(given, fields):
    settings, expected = parse(given), te.recipe.Float8CurrentScaling(**fields, per_token=True)
    for each in (settings, parse(settings.as_config())):
        assert each.quantizing_for(each.recipe) == expected
