"""Signals sent to a `mac-splat` subprocess whose `doctor` command is replaced by a test function."""

import signal
import subprocess
import sys
import textwrap

import pytest

PROGRAM = """
import signal, sys, time
from macsplat_ns.cli import doctor, main

SIGNAL = {signal_number}
signal.signal(SIGNAL, signal.default_int_handler if SIGNAL == signal.SIGINT else signal.SIG_DFL)

def run_command():
{body}

doctor.COMMANDS["doctor"] = run_command
main(["doctor"])
"""

SWALLOWING_CODE = {
    "trimesh_import": """
        class SignalingFinder:
            def find_spec(self, name, *_):
                if name == "rtree":  # an optional dependency, imported under `except BaseException`
                    sys.meta_path.remove(self)
                    signal.raise_signal(SIGNAL)
        sys.meta_path.insert(0, SignalingFinder())
        import trimesh
    """,
    "destructor": """
        class Resource:
            def __del__(self):
                signal.raise_signal(SIGNAL)
        Resource()
    """,
    "wrapped_exception": """
        try:
            signal.raise_signal(SIGNAL)
        except BaseException as error:
            raise ImportError("initialization failed") from error
    """,
}


def run_program(signal_number, *code_blocks):
    body = textwrap.indent("\n".join(map(textwrap.dedent, code_blocks)), "    ")
    program = PROGRAM.format(signal_number=int(signal_number), body=body)
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("case", SWALLOWING_CODE)
def test_swallowed_signal_stops_the_command(case, signal_number):
    process = run_program(signal_number, SWALLOWING_CODE[case], "time.sleep(3)", "print('finished')")
    assert process.returncode == 128 + signal_number
    assert process.stdout == ""


@pytest.mark.parametrize(
    ("signal_number", "expected_output"), [(signal.SIGTERM, "started\nfinished\n"), (signal.SIGINT, "started\n")]
)
def test_only_a_second_ctrl_c_aborts_cleanup(signal_number, expected_output):
    code = """
        try:
            signal.raise_signal(SIGNAL)
        finally:
            time.sleep(0.3)
            print("started")
            signal.raise_signal(SIGNAL)
            print("finished")
    """
    process = run_program(signal_number, code)
    assert process.returncode == 128 + signal_number
    assert process.stdout == expected_output


def test_temporary_handler_consumes_ctrl_c():
    code = """
        previous_handler = signal.signal(SIGNAL, lambda *_: print("consumed"))
        signal.raise_signal(SIGNAL)
        signal.signal(SIGNAL, previous_handler)
        time.sleep(0.3)
    """
    process = run_program(signal.SIGINT, code)
    assert process.returncode == 0
    assert process.stdout == "consumed\n"
