"""What the machine has, what is on offer, who runs an op, and the parts of JAX that we lean on."""
