"""Keras's own trainer under the launcher."""

import os
import re
import subprocess
import sys

SCRIPT = """
import keras, numpy as np, te_plugin as te

layers = [keras.layers.Dense(32, name=name) for name in ("first", "frozen", "last")]
layers[1].trainable = False
model = keras.Sequential([keras.Input((32,)), *layers], name="mlp")
model.compile("sgd", "mse")
x = np.random.default_rng(0).normal(size=(64, 32))
with te.install({"recipe": "Float8CurrentScaling", "rules": [{"match": "last", "recipe": "BF16"}]}):
    losses = model.fit(x, x, epochs=3, verbose=0).history["loss"]
assert losses[-1] < losses[0]
"""


def test_layers_have_the_paths_that_keras_gives_them(tmp_path):
    env = os.environ | {"KERAS_BACKEND": "jax", "KERAS_HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = dict(re.findall(r"^1 +(\S+) +dense +(\w+)", done.stderr, re.M))
    current = "Float8CurrentScaling"
    assert rows == {"mlp/first": current, "mlp/frozen": current, "mlp/last": "BF16"}
