"""Embeds every text file of a folder into Parquet, on all the cores of this machine or of a Ray cluster.

    python examples/embed_folder.py TEXTS_FOLDER OUTPUT_FOLDER

It needs the extras `examples` and `ray`. Each file gives a row of `path` and `embedding`, from its first
256 tokens.
"""

import argparse
import os

import embed
import pyarrow
import ray

from weldnn.ray import Predictor


class Embedder(Predictor):
    def __init__(self):
        super().__init__(embed.MODEL)
        self.tokenizer = embed.load_tokenizer()

    def __call__(self, batch):
        texts = [content.decode("utf-8-sig", errors="replace") for content in batch["bytes"]]
        vectors = embed.embed(self.model, self.tokenizer, texts)
        return pyarrow.table({"path": list(batch["path"]), "embedding": list(vectors)})


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("texts", type=os.path.abspath)
    parser.add_argument("output", type=os.path.abspath)
    chosen = parser.parse_args()
    # Workers have no copy of the other example, so it travels with the class.
    ray.cloudpickle.register_pickle_by_value(embed)
    files = ray.data.read_binary_files(chosen.texts, include_paths=True, file_extensions=["txt", "md"])
    files.map_batches(Embedder, batch_size=16, num_cpus=1).write_parquet(chosen.output, mode="error")


if __name__ == "__main__":
    main()
