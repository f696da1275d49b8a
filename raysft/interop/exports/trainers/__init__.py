"""Each file here describes one trainer: the columns that its loader reads, and the lines for its config."""

from raysft.interop.exports.trainers import axolotl, llama_factory, megatron, trl, verl

TRAINERS = {
    "trl": trl.TRAINER,
    "megatron": megatron.TRAINER,
    "verl": verl.TRAINER,
    "axolotl": axolotl.TRAINER,
    "llama-factory": llama_factory.TRAINER,
}
