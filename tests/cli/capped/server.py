"""Runs each command that it reads in a forked process, which spares it the import of torch."""

import gc
import json
import os
import resource
import signal
import sys
import tempfile

import psutil
import torch

import anfopt.cli.benching
import anfopt.cli.launching
import anfopt.cli.planning
import anfopt.cli.showing
import anfopt.passes
from anfopt.formats.onnx import writing

CHANGES = ("os.rename", "os.remove", "os.chmod", "os.mkdir", "os.rmdir")


def kill_before_change(number):
    """End this process just before it changes anything on disk for the `number`th time."""
    left = iter(range(number))

    def hook(event, args):
        opens = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if (opens or event in CHANGES) and next(left, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def child(args, folder, seconds=20, memory=1 << 30, disk=None, fatal=False, kill=None):
    os.chdir(folder)
    caps = {"CORE": 0, "CPU": seconds, "AS": psutil.Process().memory_info().vms + memory}
    for name, cap in (caps | ({} if disk is None else {"FSIZE": disk})).items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (cap, cap))
    if fatal:  # the kernel ends the process in the middle of a write
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    if kill is not None:
        kill_before_change(kill)
    return anfopt.cli.main(args)


def serve(request):
    outlet, inlet = os.pipe()
    if not (pid := os.fork()):
        os.dup2(inlet, 1)
        os.dup2(inlet, 2)
        try:
            status = child(**request)
            sys.stdout.flush()
            os._exit(status)
        finally:
            os._exit(99)
    os.close(inlet)
    with open(outlet) as pipe:
        text = pipe.read()
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), text


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:  # the first save imports much of torch
        text = 'graph $g(%x: f32[1]) { %y = Pointwise{"mul"}(%x, 2.0) return %y }'
        anfopt.save(anfopt.ir.parse(text), f"{scratch}/m.pt2")
    gc.freeze()  # or a child's first collection copies every page
    writing.LARGEST_FILE = 1000  # so that small models have a data file too
    for line in sys.stdin:
        print(json.dumps(serve(json.loads(line))), flush=True)
