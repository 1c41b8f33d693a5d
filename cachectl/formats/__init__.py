"""One adapter per native cache format. To add a format, subclass `Format` and list it here."""

from cachectl.formats.base import Format
from cachectl.formats.benchmark import Benchmarks
from cachectl.formats.flaggems import FlagGems
from cachectl.formats.recorded import Recorded
from cachectl.formats.tilelang import Tilelang
from cachectl.formats.triton import Triton

FORMATS: dict[str, Format] = {
    adapter.family: adapter for adapter in (Tilelang(), Triton(), FlagGems(), Recorded(), Benchmarks())
}
