"""What a seed's model is: its recipe, sizes and layers."""

import dataclasses
import random

# In turn, so that any 20 seeds in a row have them all.
RECIPES = [
    *("auto", "Float8CurrentScaling", "auto", "BF16", "DelayedScaling"),
    *("auto", "Float8BlockScaling", "auto", "Float8RowwiseScaling", "MXFP8BlockScaling"),
    *("auto", "DelayedScaling", "auto", "BF16", "NVFP4BlockScaling"),
    *("auto", "Float8CurrentScaling", "auto", "DelayedScaling", "auto"),
]
# With left padding and a given mask, some queries are blind: they see no key.
MASKS = ["none", "causal", "window", "left padding", "right padding", "packed", "given"]
# So that sixteen processes fit on one card.
_MOST_LOGITS = 2**27


@dataclasses.dataclass(frozen=True)
class Sizes:
    """Those of one microbatch."""

    batch: int
    length: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_width: int
    words: int


@dataclasses.dataclass(frozen=True)
class Spec:
    """`large` sizes are those at which `auto` must quantize.

    With `default_flags`, the swapped model is compiled as a user's is, which is slow.
    """

    seed: int
    recipe: str
    default_flags: bool
    fast: bool
    quantized_head: bool
    large: bool
    sizes: Sizes
    dtype: str
    stored_as: str
    layers: int
    tied: bool
    centered: bool
    biases: bool
    activation: str
    gated: bool
    joined_qkv: bool
    rotary: str
    soft_cap: bool
    mask: str
    hiding: str
    experts: int
    scan: bool
    remat: str
    microbatches: int
    loss: str

    @property
    def config(self):
        config = {"recipe": self.recipe}
        if self.fast:
            config[self.recipe] = {"accumulation": "fast"}
        if self.quantized_head:
            config["rules"] = [{"match": "embed|head", "recipe": self.recipe}]
        return config

    @property
    def must_quantize(self):
        return self.large if self.recipe == "auto" else self.recipe != "BF16"

    def __str__(self):
        fields = dataclasses.asdict(self.sizes) | dataclasses.asdict(self)
        del fields["sizes"], fields["seed"], fields["recipe"]
        words = (name if x is True else f"{name}={x}" for name, x in fields.items() if x)
        return f"seed {self.seed}, {self.recipe}: {', '.join(words)}"


def _words(rng, tokens):
    most = _MOST_LOGITS // tokens
    published = [words for words in (50257, 32001, 30522, 32000) if words <= most]
    return rng.choice([*published, *(rng.randrange(1001, min(most, 20000), 2) for _ in range(2))])


def _sizes(rng, large, small, experts):
    heads = rng.choice([2, 3, 4, 6] if small else [3, 4, 6, 8, 12])
    kv_heads = rng.choice([n for n in (heads, heads, heads // 2, 1) if heads % n == 0])
    if small:
        width, hidden, words = (
            rng.randrange(*bounds) for bounds in ((48, 97), (64, 161), (99, 400))
        )
        return Sizes(2, rng.randrange(60, 100), width, hidden, heads, kv_heads, 16, words)
    head_width = rng.choice([64, 64, 64, 128, 128, 32, 40, 72, 80, 96, 160, 256])
    if large:
        batch, length = rng.choice([(4, 1024), (8, 512), (8, 514), (16, 257), (16, 273), (4, 1036)])
        width, hidden = rng.choice([(1024, 3072), (768, 3072), (1040, 2576), (1152, 2048)])
        width, hidden = (1024, rng.choice([2048, 2064])) if experts else (width, hidden)
        if rng.random() < 0.5:
            heads, kv_heads, head_width = rng.choice([(16, 16, 64), (8, 8, 128), (12, 12, 96)])
    else:
        batch = rng.randrange(1, 5)
        length = rng.choice([128, 256, 512, rng.randrange(100, 700), rng.randrange(101, 700, 2)])
        # Kernels take whole tiles, multiples of 8 and all other widths in different ways.
        width, hidden = (
            rng.randrange(256, most, rng.choice([128, 128, 32, 8, 1])) for most in (1100, 2100)
        )
    return Sizes(
        batch, length, width, hidden, heads, kv_heads, head_width, _words(rng, batch * length)
    )


def spec_of(seed, small=False):
    """`small` gives the same kinds of model at sizes for a CPU."""
    rng, recipe = random.Random(seed), RECIPES[seed % len(RECIPES)]

    def chance(share):
        return rng.random() < share

    large = chance(0.75 if recipe == "auto" else 0.1) and not small
    experts = rng.choice([3, 4] if large else [3, 4, 8]) * chance(0.25)
    dtype = rng.choice(["bfloat16"] * 7 + ["float16"] * 2 + ["float32"])
    # On Hopper, `auto` quantizes experts only in bfloat16.
    dtype = "bfloat16" if experts and large else dtype
    per_tensor = recipe in ("Float8CurrentScaling", "DelayedScaling")
    layers = 1 if experts and large else rng.choice([1, 2, 2])
    scan = chance(0.5) and layers > 1
    hiding = rng.choice(["least", "added", "zeroed", "library"])
    # JAX's own attention asks for a precision that a CPU lacks in float16.
    hiding = "least" if (hiding, dtype, small) == ("library", "float16", True) else hiding
    return Spec(
        seed=seed,
        recipe=recipe,
        default_flags=seed % 31 == 5,
        fast=chance(0.5) and per_tensor,
        quantized_head=chance(0.3) and per_tensor,
        large=large,
        sizes=_sizes(rng, large, small, experts),
        dtype=dtype,
        stored_as=dtype if chance(0.2) and dtype == "bfloat16" else "float32",
        layers=layers,
        tied=chance(0.65),
        centered=chance(0.5),
        biases=chance(0.5),
        activation=rng.choice(["gelu", "gelu", "silu", "silu", "relu", "squared relu"]),
        gated=chance(0.5),
        joined_qkv=chance(0.5),
        rotary=rng.choice(["", "", "halves", "pairs", "normed halves"]),
        soft_cap=chance(0.15),
        mask=MASKS[seed % len(MASKS)],
        hiding=hiding,
        experts=experts,
        scan=scan,
        remat=rng.choice(["", "", "everything", "all but dots"]),
        microbatches=rng.choice([1, 1, 1, 2, 3]),
        loss=rng.choice(["optax", "optax", "gather", "smoothed", "z-loss"]),
    )
