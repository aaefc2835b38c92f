"""Compare the gateway's estimates of a text's tokens with real tokenizers' counts.

    python -m benchmarks.token_estimates [FILE ...]

It measures some built-in samples, and any UTF-8 files that are named. The tokenizers come from Hugging Face.
"""

import argparse
import base64
import inspect
import json
import random
import string
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from cachewall.dialects.token_estimates import estimate_tokens

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B")  # vocabularies of 49,152 and 128,256
SAMPLE_CHARACTERS = 30_000
REPOSITORY = Path(__file__).parent.parent


def built_in_samples() -> dict[str, str]:
    rng = random.Random(0)
    records = [
        {"id": index, "name": rng.choice(["Alice", "Bob"]), "price": rng.randrange(10**5) / 100, "tags": ["new"]}
        for index in range(500)
    ]
    rows = [",".join(str(rng.randrange(10**6)) for _ in range(8)) for _ in range(500)]
    return {
        "English (the Apache licence)": (REPOSITORY / "LICENSE").read_text(),
        "Python (argparse)": inspect.getsource(argparse),
        "JSON records": json.dumps(records),
        "JSON records, indented": json.dumps(records, indent=2),
        "Numbers in CSV": "\n".join(rows),
        "Base64": base64.b64encode(rng.randbytes(SAMPLE_CHARACTERS)).decode(),
        "Random letters": "".join(rng.choices(string.ascii_lowercase, k=SAMPLE_CHARACTERS)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    samples = built_in_samples() | {path.name: path.read_text("utf-8") for path in parser.parse_args().files}
    tokenizers = [Tokenizer.from_file(hf_hub_download(model, "tokenizer.json")) for model in MODELS]

    print(f"Each estimate over the true count, for {' and '.join(MODELS)}\n")
    print("| Text | Low | Likely | High |\n|---|---|---|---|")
    for name, whole_text in samples.items():
        text = whole_text[:SAMPLE_CHARACTERS]
        counts = [len(tokenizer.encode(text, add_special_tokens=False)) for tokenizer in tokenizers]
        cells = [", ".join(f"{estimate / count:.2f}" for count in counts) for estimate in estimate_tokens(text)]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
