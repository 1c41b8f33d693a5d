"""One adapter per native cache format. To add a format, subclass `Format` and list it here."""

from cachectl.formats.benchmark.format import Benchmarks
from cachectl.formats.common.base import Format
from cachectl.formats.flaggems.format import FlagGems
from cachectl.formats.recorded.format import Recorded
from cachectl.formats.tilelang.format import Tilelang
from cachectl.formats.triton.format import Triton

FORMATS: dict[str, Format] = {
    adapter.family: adapter for adapter in (Tilelang(), Triton(), FlagGems(), Recorded(), Benchmarks())
}
