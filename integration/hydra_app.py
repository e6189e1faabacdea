"""A user's app. It is copied out of the checkout, and never mentions te_plugin in Python."""

import hydra
import jax


@hydra.main(".", "config", version_base="1.3")
def main(cfg):
    model = hydra.utils.instantiate(cfg.model)
    x = jax.numpy.linspace(-1, 1, 32).reshape(2, 16)
    y = model.apply(model.init(jax.random.key(0), x), x)
    print("RESULT", cfg.te.recipe, y.shape[1], float(abs(y).sum()))


main()
