"""Two small Hydra apps that train stock Flax classifiers on real data, under any recipe."""
