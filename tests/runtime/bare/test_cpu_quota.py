"""A container's CPU quota sizes the threads. The kernel's files are written out, as each kind of host has them."""

import openvino as ov
import pytest
from openvino import opset13 as ops

from ovdeploy.runtime import cpus
from ovdeploy.runtime.builds import compile_graph
from ovdeploy.runtime.devices import Settings, usable_cpus
from ovdeploy.runtime.read_ahead import ThreadQuota

V2 = "30 25 0:26 / {}/v2 rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "33 32 0:30 ROOT {}/v1 rw - cgroup cgroup rw,cpu,cpuacct"
CPUSET = "35 32 0:32 / {}/cpuset rw - cgroup cgroup rw,cpuset"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


HOSTS = {
    "Docker on v2": ("0::/", [V2], {"v2/cpu.max": "200000 100000\n"}, 2),
    "a share is rounded up": ("0::/", [V2], {"v2/cpu.max": "25000 50000\n"}, 1),
    "no quota": ("0::/", [V2], {"v2/cpu.max": "max 100000\n"}, None),
    "more than there are": ("0::/", [V2], {"v2/cpu.max": "6400000 100000\n"}, None),
    "the parent's is tighter": (
        "0::/pod/app:1",
        [V2],
        {"v2/pod/cpu.max": "250000 100000", "v2/pod/app:1/cpu.max": "800000 100000", "v2/other/cpu.max": "1 1"},
        3,
    ),
    "Docker on v1": ("3:cpuset:/\n2:cpu,cpuacct:/docker/ab", [V1.replace("ROOT", "/docker/ab")], v1("v1", 400000), 4),
    "both versions": (
        "3:cpuset:/\n2:cpu,cpuacct:/job\n0::/",
        [CPUSET, V1.replace("ROOT", "/"), V2],
        v1("v1", -1) | v1("v1/job", 150000) | v1("cpuset", 100000),
        2,
    ),
    "another's group is mounted": ("2:cpu,cpuacct:/mine", [V1.replace("ROOT", "/theirs")], v1("v1", 100000), None),
    "damaged": ("nonsense", ["", "- cgroup2"], {}, None),
}


@pytest.fixture
def host(tmp_path, monkeypatch):
    def make(groups, mounts, files):
        root = tmp_path / "a b"
        mountinfo = "\n".join(mounts).replace("{}", root.as_posix().replace(" ", "\\040"))
        for name, text in {"cgroup": groups, "mountinfo": mountinfo, **files}.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        monkeypatch.setattr(cpus, "PROCESS", root)
        monkeypatch.setattr(cpus, "allowed_cpus", lambda: 16)

    return make


@pytest.mark.parametrize("name", HOSTS)
def test_the_quota_is_read(host, name):
    *files, quota = HOSTS[name]
    host(*files)
    assert (cpus.cpu_quota(), usable_cpus(), ThreadQuota().threads) == (quota, quota or 16, quota or 16)
    assert Settings().properties("CPU").get("INFERENCE_NUM_THREADS") == quota


@pytest.mark.parametrize("mode", ["latency", "throughput"])
def test_openvino_keeps_to_it_unless_the_user_says_otherwise(host, mode):
    host(*HOSTS["a share is rounded up"][:3])
    x = ops.parameter([1, 8], ov.Type.f32)
    build = compile_graph(ov.Model([ops.relu(x)], [x]), "CPU", Settings(mode=mode))
    assert (build.threads, build.streams, build.pinning) == (1, 1, False)
    chosen = Settings(mode=mode, threads=2, pinning=True).properties("CPU")
    assert (chosen["INFERENCE_NUM_THREADS"], chosen["ENABLE_CPU_PINNING"]) == (2, True)
