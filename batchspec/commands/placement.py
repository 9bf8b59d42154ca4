"""Which shard this process runs."""

from batchspec.data.shards import Shard
from batchspec.errors import BatchspecError
from batchspec.options import ShardOptions


def choose_shard(options: ShardOptions, recorded_count: int | None) -> Shard:
    count = options.count or recorded_count or 1
    if options.index is None and count > 1:
        raise BatchspecError(f"the job has {count} shards: set shard.index")
    if (options.index or 0) >= count:
        raise BatchspecError(f"shard.index={options.index} is not below shard.count={count}")
    return Shard(options.index or 0, count)
