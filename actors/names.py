"""Where a deployment's actors are found."""

import ray

SUPERVISOR_NAME = "supervisor"


def namespace_of(deployment: str) -> str:
    return f"kvcluster.{deployment}"


def deployment_names() -> list[str]:
    actors, prefix = ray.util.list_named_actors(all_namespaces=True), namespace_of("")
    spaces = (actor["namespace"] for actor in actors if actor["name"] == SUPERVISOR_NAME)
    return sorted(space.removeprefix(prefix) for space in spaces if space.startswith(prefix))


def shard_actor_names(deployment: str) -> list[str]:
    return [
        actor["name"]
        for actor in ray.util.list_named_actors(all_namespaces=True)
        if actor["namespace"] == namespace_of(deployment) and actor["name"] != SUPERVISOR_NAME
    ]
