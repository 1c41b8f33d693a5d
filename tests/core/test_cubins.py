"""Resources equal what NVIDIA's own tool says. Triton's wheel brings that tool, and the assembler."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from cachectl.machine.cubin import kernels_in

pytestmark = pytest.mark.frameworks

# An array that is indexed at run time has to live on the stack.
PTX = """
.version 8.0
.target sm_90
.address_size 64
.visible .entry indexed(.param .u64 out) {
    .local .align 8 .b8 array[264];
    .shared .align 8 .b8 tile[4096];
    .reg .b64 %at, %index, %value;
    ld.param.u64 %at, [out];
    ld.global.u64 %index, [%at];
    st.volatile.shared.u64 [tile], %index;
    mov.u64 %value, array;
    add.u64 %index, %index, %value;
    st.local.u64 [%index], %at;
    ld.local.u64 %value, [array];
    st.global.u64 [%at], %value;
}
.visible .entry idle() { ret; }
"""


def tool(name, *arguments):
    path = Path(find_spec("triton").origin).parent / "backends/nvidia/bin" / name
    return subprocess.run([path, *arguments], capture_output=True, text=True, check=True).stdout


def stated_by_cuobjdump(path):
    pattern = r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)"
    found = re.findall(pattern, tool("cuobjdump", "-res-usage", path))
    return sorted((symbol, *map(int, numbers)) for symbol, *numbers in found)


def test_every_cubin_of_the_fixtures(corpus):
    paths = list(corpus.glob("**/*.cubin"))
    assert len(paths) > 50
    for path in paths:
        assert sorted(kernels_in(path.read_bytes())) == stated_by_cuobjdump(path) != [], path


def test_a_cubin_with_a_stack_and_two_kernels(tmp_path):
    (tmp_path / "k.ptx").write_text(PTX)
    tool("ptxas", "-arch=sm_90", tmp_path / "k.ptx", "-o", tmp_path / "k.cubin")
    idle, indexed = sorted(kernels_in((tmp_path / "k.cubin").read_bytes()))
    assert [idle, indexed] == stated_by_cuobjdump(tmp_path / "k.cubin")
    assert (idle.stack_bytes, indexed.stack_bytes) == (0, 264) and indexed.static_shared_bytes >= 4096
