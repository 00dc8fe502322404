"""One model served from many machines: the plan, the router, and the shards on Ray."""
