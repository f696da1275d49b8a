"""Processes that begin with torch and transformers imported, which would take each of them seconds.

They are forked from this process, with whatever is patched in it. Once it has joined Ray, they come from a server
that has done nothing else.
"""

import multiprocessing
import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from tests.support import ROOT

multiprocessing.set_forkserver_preload(
    ["peft", "raysft.training.loop", "torch.distributed.run", "transformers.models.llama.modeling_llama"]
)


def _renew_thread_pool():
    """After a fork, torch makes its pool anew at the first use. Threads that race for that, as in loading, fail."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(torch.get_num_threads())


def _child(folder, environment, function, arguments):
    _renew_thread_pool()
    os.register_at_fork(after_in_child=_renew_thread_pool)  # for the ranks of torchrun
    os.environ.update(environment)
    os.chdir(ROOT)
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # in place of pytest's
    function(*arguments)


def run_forked(function, *arguments):
    """What a function prints in a process of its own."""
    in_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    context = multiprocessing.get_context("fork" if sys.platform == "linux" and not in_ray else "forkserver")
    with tempfile.TemporaryDirectory() as folder:
        process = context.Process(target=_child, args=(folder, dict(os.environ), function, arguments))
        process.start()
        try:
            process.join(900)
        finally:
            process.terminate()
        assert process.exitcode == 0, Path(folder, "err").read_text()
        return Path(folder, "out").read_text()


def _launch(arguments):
    from torch.distributed.elastic.rendezvous import dynamic_rendezvous
    from torch.distributed.run import main

    # To name itself in a log that is off, it would search every imported module for each frame of pytest's stack.
    dynamic_rendezvous.get_method_name = lambda: "rendezvous"
    main(arguments)


def torchrun(ranks, script, *arguments):
    """What a script prints under torchrun, on loopback."""
    import_module("transformers.integrations.mistral.tokenizer")  # AutoTokenizer would, in every rank
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    forked = ["--start-method=fork", "--run-path", f"--nproc-per-node={ranks}"]
    return run_forked(_launch, [*local, *forked, str(ROOT / script), *map(str, arguments)])
