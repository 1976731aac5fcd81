"""How deep to look when the user does not say."""

from pipeline.model import MAX_LOOPS, Layout


def default_loop_counts(layout: Layout) -> range:
    """1 to 3K, as in the paper. A NonLoop model runs once."""
    return range(1, 2 if layout.loops == 1 else min(3 * layout.loops, MAX_LOOPS) + 1)
