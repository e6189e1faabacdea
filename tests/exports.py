"""Reads an export with safetensors and NumPy alone, as docs/export.md describes it."""

import json

import ml_dtypes
import numpy as np
import safetensors

_DTYPES = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "BF16": ml_dtypes.bfloat16,
    "F32": np.float32,
    "I32": np.int32,
    "U8": np.uint8,
}


def stored(path):
    """Its tensors, and its quantization config."""
    if path.is_file():
        with safetensors.safe_open(path, "np") as file:
            files, config = [path], json.loads(file.metadata()["quantization_config"])
    else:
        index, files = path / "model.safetensors.index.json", [path / "model.safetensors"]
        if index.exists():
            files = {path / name for name in json.loads(index.read_text())["weight_map"].values()}
        config = json.loads((path / "config.json").read_text())["quantization_config"]
    tensors = {
        name: np.frombuffer(x["data"], _DTYPES[x["dtype"]]).reshape(x["shape"])
        for file in files
        for name, x in safetensors.deserialize(file.read_bytes())
    }
    return tensors, config


def loaded(path):
    """Its tensors, with the FP8 ones times their scales."""
    tensors, config = stored(path)
    for group in config["config_groups"].values():
        scheme = group["weights"]
        for module in group["targets"]:
            name = f"{module}.weight".removeprefix(".")
            data, scale = tensors[name], tensors.pop(f"{name}_scale")
            assert data.dtype == ml_dtypes.float8_e4m3fn
            block = scheme.get("block_structure") or (1, scheme.get("group_size", data.shape[1]))
            assert scale.shape == tuple(-(-n // b) for n, b in zip(data.shape, block, strict=True))
            if scale.dtype == np.uint8:
                scale = np.exp2(scale.astype(np.float32) - 127)
            scale = scale.repeat(block[0], 0).repeat(block[1], 1)
            tensors[name] = data.astype(np.float32) * scale[: len(data), : data.shape[1]]
    assert not any(x.dtype == ml_dtypes.float8_e4m3fn for x in tensors.values())
    return tensors
