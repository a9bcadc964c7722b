import subprocess
import sys

PROGRAM = """
import gc, weakref
from ovdeploy_cli.main import fast_gc

class Cycle:
    def __init__(self):
        self.itself = self

with fast_gc():
    kept, dropped = Cycle(), Cycle()
    import fractions
    gc.collect(0)
    print(any(found is kept for found in gc.get_objects(generation=2)))
    dropped = weakref.ref(dropped)
    gc.collect()
    print(dropped() is None)
print(gc.get_freeze_count() > 0, gc.callbacks)
"""


def test_what_is_there_after_an_import_is_aged_at_once_and_can_still_be_collected():
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)
    assert printed.splitlines() == ["True", "True", "True []"]
