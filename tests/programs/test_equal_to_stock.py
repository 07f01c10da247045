import re
import socket
from pathlib import Path

from support import run_python

PROGRAM = Path(__file__).with_name("training.py")


def results(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return re.findall(r"^result (\w+) (\S+)$", done.stdout, re.MULTILINE)


def test_a_trainer_fine_tune_and_forked_and_spawned_data_loaders():
    stock, shimmed = (results(run_python(PROGRAM, "data_loaders", "trainer", env={"FTSAFE_AUTO": on})) for on in "01")
    assert (stock[0][0], shimmed) == ("False", [("True", stock[0][1])])


def test_accelerate_launch_on_two_cpu_ranks():
    def launch(auto):
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            port = placeholder.getsockname()[1]
        # Without MPI, this is the launcher that starts several local ranks. The program itself asks for the CPU.
        options = ["--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
        variables = {"FTSAFE_AUTO": auto, "GLOO_SOCKET_IFNAME": "lo"}
        return results(run_python("-m", "accelerate.commands.launch", *options, PROGRAM, "two_ranks", env=variables))

    stock = launch("0")
    assert stock == [("False", stock[0][1])] * 2
    assert launch("1") == [("True", stock[0][1])] * 2
