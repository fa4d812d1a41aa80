"""The sharding rules that hold, found by running shards against the whole."""
