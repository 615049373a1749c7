"""Serves `python -m conformance` from forks of one process, since starting costs more than most commands do.

Each line of standard input asks for one command, and is answered with its exit status.
"""

import gc
import json
import os
import runpy
import sys


def become_a_command():
    """Returns in each fork, set up as a new process would be."""
    while line := sys.stdin.readline():
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        arguments, cwd, environment, outputs = json.loads(line)
        for number, path in enumerate([os.devnull, *outputs]):
            os.dup2(os.open(path, os.O_RDWR), number)
        os.chdir(cwd)
        os.environ.clear()
        os.environ.update(environment)
        sys.argv[1:], sys.path[0] = arguments, cwd
        return
    sys.exit()


if __name__ == "__main__":
    import conformance.cli
    import conformance.report.folders
    import conformance.runner.engine
    from conformance.cases import catalogue

    catalogue()
    gc.freeze()
    become_a_command()
    runpy.run_module(conformance.__name__, run_name="__main__", alter_sys=True)
