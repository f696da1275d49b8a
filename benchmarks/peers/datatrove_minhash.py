"""datatrove's four MinHash stages on a folder of chats: `python -m benchmarks.peers.datatrove_minhash IN WORK CORES`.

It has its default settings but for words, which are cut at spaces. That is faster than its own choice, spaCy.
"""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.word_tokenizers import WordTokenizer


class AtSpaces(WordTokenizer):
    def word_tokenize(self, text):
        return text.split()

    def sent_tokenize(self, text):
        return [text]

    def span_tokenize(self, text):
        return [(0, len(text))]


def as_document(reader, row, path, number):
    return {"text": "\n".join(message["content"] for message in row["messages"]), "id": f"{path}/{number}"}


def main(folder: str, work: str, cores: int) -> None:
    reader, kept = JsonlReader(folder, adapter=as_document), JsonlWriter(f"{work}/kept", compression=None)
    stages = [
        ([reader, minhash.MinhashDedupSignature(f"{work}/signatures", language=AtSpaces())], cores),
        ([minhash.MinhashDedupBuckets(f"{work}/signatures", f"{work}/buckets")], minhash.MinhashConfig().num_buckets),
        ([minhash.MinhashDedupCluster(f"{work}/buckets", f"{work}/removed")], 1),
        ([reader, minhash.MinhashDedupFilter(f"{work}/removed"), kept], cores),
    ]
    for number, (steps, tasks) in enumerate(stages):
        logs = f"{work}/logs/{number}"
        LocalPipelineExecutor(steps, tasks, min(tasks, cores), logs, start_method="fork").run()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
