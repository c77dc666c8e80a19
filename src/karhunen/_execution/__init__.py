"""The memory budget, the block planner, and the loop over blocks on threads or on a cluster."""
