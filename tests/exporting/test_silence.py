import subprocess
import sys

PROGRAM = """
import ctypes, logging, os, threading, torch, ovdeploy

logging.getLogger("app").addHandler(logging.StreamHandler())
ovdeploy_log = logging.getLogger("ovdeploy")
ovdeploy_log.addHandler(logging.FileHandler("log.txt"))
ovdeploy_log.setLevel(logging.DEBUG)

class Unconvertible(torch.nn.Module):
    def forward(self, x):
        print("from Python")
        if torch.jit.is_tracing():
            ctypes.CDLL(None).printf(b"buffered in C")
            os.write(2, b"to the descriptor")
            other = threading.Thread(target=lambda: (print("the app prints"), logging.getLogger("app").error("logs")))
            other.start()
            other.join()
        return torch.stft(x, 8, 4, window=torch.ones(8), return_complex=True).abs()

try:
    ovdeploy.export(Unconvertible(), torch.rand(1, 32), route="legacy", fixed_batch=True)
except ovdeploy.ExportError:
    os.write(1, b"refused\\n")
"""


def test_a_failed_exporter_prints_only_to_the_log_and_other_threads_are_heard(tmp_path):
    # In a process of its own, because pytest replaces the streams and their descriptors.
    finished = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert (set(finished.stdout.splitlines()), set(finished.stderr.splitlines())) == (
        {"the app prints", "refused"},
        {"logs"},
    )
    log = (tmp_path / "log.txt").read_text()
    assert all(text in log for text in ("from Python", "buffered in C", "to the descriptor", "Torch IR graph"))
