"""Which of a deployment's workers a scheduler means."""

from collections.abc import Mapping
from dataclasses import dataclass

from kvcluster.errors import ConfigError
from kvcluster.store.profiles import Profile


@dataclass(frozen=True)
class Selection:
    """Matches what agrees with every field that is set."""

    model: str | None = None
    weights: str | None = None
    labels: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        if not all(each is None or isinstance(each, str) for each in (self.model, self.weights)):
            raise ConfigError("model and weights must be text, as `status` shows them")
        labels = {} if self.labels is None else self.labels
        if not isinstance(labels, Mapping) or not all(
            isinstance(text, str) for pair in labels.items() for text in pair
        ):
            raise ConfigError("labels must map text to text")

    def matches(self, profile: Profile, labels: Mapping[str, str]) -> bool:
        return (
            self.model in (None, profile.model)
            and self.weights in (None, profile.namespace.weights)
            and (not self.labels or self.labels.items() <= labels.items())
        )


ALL = Selection()
