"""A stand-in for the `advtools` command that forks one waiting process, so that the libraries are imported once.

For tests that run the command dozens of times. Each run keeps its own arguments, folder, streams and exit code, but
has the environment that `resident` was given.
"""

import json
import os
import shlex
import socket
import socketserver
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

SLOW_IMPORTS = ("advtools.jobs.fabricate", "advtools.jobs.hide", "advtools.jobs.evaluate", "timm")


@contextmanager
def resident(environment):
    """Yields the environment with the stand-in first on its PATH."""
    with tempfile.TemporaryDirectory() as folder:  # pytest's paths can be too long for a socket
        address, command = f"{folder}/socket", Path(folder, "advtools")
        command.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, __file__, "call", address])} "$@"\n')
        command.chmod(0o755)
        serving = [sys.executable, __file__, "serve", address]
        with subprocess.Popen(serving, env=environment, stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout.readline() == b"ready\n"
                yield environment | {"PATH": f"{folder}{os.pathsep}{environment['PATH']}"}
            finally:
                server.kill()


def serve(address):
    from advtools.stages.cli import main

    for name in SLOW_IMPORTS:
        import_module(name)

    def run(connection, *_):
        message, streams, *_ = socket.recv_fds(connection, 1 << 16, 3)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        folder, *arguments = json.loads(message)
        os.chdir(folder)
        try:
            main(arguments)
        except SystemExit as ended:
            sys.stdout.flush()
            connection.send(bytes([ended.code or 0]))

    server = socketserver.ForkingUnixStreamServer(address, run)
    print("ready", flush=True)
    server.serve_forever()


def call(address, *arguments):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [json.dumps([str(Path.cwd()), *arguments]).encode()], [0, 1, 2])
        code = connection.recv(1)
    sys.exit(code[0] if code else 1)  # a crash sends none


if __name__ == "__main__":
    {"serve": serve, "call": call}[sys.argv[1]](*sys.argv[2:])
