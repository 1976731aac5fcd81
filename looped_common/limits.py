"""Bounds far above real use, so that absurd input is refused at once. docs/limits.md lists them.

The model's limits are in pipeline/model, which exports carry without this package.
"""

from looped_common.errors import UserError

CONFIG_BYTES = 2_000_000
CONFIG_DEPTH = 50  # of sections, lists, dotted keys and `extends`
CONFIG_VALUES = 200_000  # with YAML's aliases expanded
NUMBER_DIGITS = 100
NUMBERS_IN_A_LIST = 100_000  # as in --loops 1-7,14
ARMS = 10_000  # the runs of one study: arms times seeds, and tuning's trials
GLOBAL_BATCH = 10_000_000
STEPS = 1_000_000_000_000
TIMEOUT_MINUTES = 1_000_000
LATENCY_BATCH = 100_000
SEQUENCE_LENGTH = 10_000_000
GENERATED_ITEMS = 1_000_000_000
GENERATED_TEST_ITEMS = 100_000  # of one difficulty
GENERATED_DIFFICULTY = 1_000  # steps, nodes or digits
SHOTS = 10_000
SCORED_TEXT = 50_000_000  # characters under `looped eval --text`, whose tokens are held in memory
PROCESSES = 1_024  # on one node


def check_limit(what: str, value: float, limit: int) -> None:
    """`what` names the key or file, and what is counted if that is not plain."""
    if value > limit:
        raise UserError(f"{what}: {value:,} is over the limit of {limit:,}; see docs/limits.md")
