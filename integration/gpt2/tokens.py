"""Writes the .txt files under a folder as GPT-2 tokens, with a tokenizer that it downloads."""

import argparse
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("out", type=Path, help="a .npy file")
args = parser.parse_args()
if not (files := sorted(args.folder.rglob("*.txt"))):
    parser.error(f"There is no .txt file under {args.folder}.")
tokenizer = Tokenizer.from_pretrained("openai-community/gpt2")
documents = tokenizer.encode_batch([f"{path.read_text('utf-8')}<|endoftext|>" for path in files])
np.save(args.out, np.concatenate([np.uint16(document.ids) for document in documents]))
