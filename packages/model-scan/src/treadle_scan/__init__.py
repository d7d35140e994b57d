"""An optimising scan: a recurrence is traced, differentiated and run as straight-line code."""

from ._arguments import Scan
from ._scan import explain, explain_all, scan, scan_all, without
from ._taps import taps, with_past

__all__ = ["Scan", "explain", "explain_all", "scan", "scan_all", "taps", "with_past", "without"]
