"""The step in which a worker can afford to wait for its loads."""

from kvcluster.engines.vllm.messages import Step


class IdleStep(Step):
    """The engine has nothing to compute, and steps only to hear from the connector."""
