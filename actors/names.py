"""Where a deployment's actors are found."""

SUPERVISOR_NAME = "supervisor"


def namespace_of(deployment: str) -> str:
    return f"kvcluster.{deployment}"
