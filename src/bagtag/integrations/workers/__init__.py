"""Pools, queues and schedulers, which run one request's work somewhere else."""
