"""Downloads the tests' model as DIR/smol.gguf, and writes which it is in DIR/name."""

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from convert import convert

PREFERRED = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Some mirrors of the hub hold only the best-known models.
SUBSTITUTE = "distilbert/distilgpt2"
# By name, since not every mirror of the hub can list a repository.
FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]


def fetch(repository: str, folder: Path) -> None:
    source = folder / repository
    for file in FILES:
        hf_hub_download(repository, file, local_dir=source)
    convert(source, folder / "smol.gguf")
    (folder / "name").write_text(repository, encoding="utf-8")


def main(folder: Path) -> None:
    try:
        fetch(PREFERRED, folder)
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        print(f"{PREFERRED} cannot be fetched: {error.__cause__ or error}", file=sys.stderr)
        print(f"Using {SUBSTITUTE}. Remove {folder} to try again.", file=sys.stderr)
        fetch(SUBSTITUTE, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
