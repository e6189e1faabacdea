"""Stores an export's weights and logits in Transformers: FOLDER DTYPE TOKENS RESULT."""

import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM

folder, dtype, tokens, result = sys.argv[1:]
model, info = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
assert not any(info.values()), info
in_fp8 = sum(x.dtype == torch.float8_e4m3fn for x in model.state_dict().values())
with torch.no_grad():
    logits = model(torch.from_numpy(np.load(tokens)).long()).logits
weights = {k: x.float().numpy() for k, x in model.state_dict().items() if ".layers.1." in k}
np.savez(result, logits=logits.float().numpy(), in_fp8=in_fp8, **weights)
